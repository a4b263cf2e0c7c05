"""Qwen3: an RMSNorm on each query and key head."""

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, RMSNorm
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import window_by_layer_type


def build(model: Scope) -> Decoder:
    return Decoder(model, block)


def block(layer: Scope, index: int) -> Block:
    window, bias = window_by_layer_type(layer.config, index), layer.config.attention_bias
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(layer / "self_attn", index, window, bias=bias, qk_norm=RMSNorm),
        RMSNorm(layer / "post_attention_layernorm"),
        GatedMLP(layer / "mlp"),
    )
