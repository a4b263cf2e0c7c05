"""Llama, and the models that use its architecture, such as SmolLM2."""

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, RMSNorm
from rollout.engine.models.scope import Scope


def build(model: Scope) -> Decoder:
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(layer / "self_attn", index, bias=layer.config.attention_bias),
        RMSNorm(layer / "post_attention_layernorm"),
        GatedMLP(layer / "mlp", bias=layer.config.mlp_bias),
    )
