"""Qwen2 and Qwen2.5: biases on queries, keys and values."""

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, RMSNorm
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import window_by_layer_type


def build(model: Scope) -> Decoder:
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    window = window_by_layer_type(layer.config, index)
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(layer / "self_attn", index, window, qkv_bias=True),
        RMSNorm(layer / "post_attention_layernorm"),
        GatedMLP(layer / "mlp"),
    )
