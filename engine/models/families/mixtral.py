"""Mixtral: Mistral with an MoE in every layer."""

from rollout.engine.models.layers import Attention, Block, Decoder, MoE, RMSNorm
from rollout.engine.models.scope import Scope


def build(model: Scope) -> Decoder:
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(layer / "self_attn", index, layer.config.sliding_window),
        RMSNorm(layer / "post_attention_layernorm"),
        MoE(layer / "mlp", layer.config.num_local_experts, layer.config.intermediate_size),
    )
