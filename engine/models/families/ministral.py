"""Ministral 8B: Mistral, with a sliding window in some layers only."""

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, RMSNorm
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import window_by_layer_type


def build(model: Scope) -> Decoder:
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(layer / "self_attn", index, window_by_layer_type(layer.config, index)),
        RMSNorm(layer / "post_attention_layernorm"),
        GatedMLP(layer / "mlp"),
    )
