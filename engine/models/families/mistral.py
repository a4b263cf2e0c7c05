"""Mistral: an optional sliding window, the same in every layer."""

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, RMSNorm
from rollout.engine.models.scope import Scope


def build(model: Scope) -> Decoder:
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(layer / "self_attn", index, layer.config.sliding_window),
        RMSNorm(layer / "post_attention_layernorm"),
        GatedMLP(layer / "mlp"),
    )
