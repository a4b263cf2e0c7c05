"""Ministral 3 and Devstral 2: Mistral, with queries that grow past the original context."""

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, RMSNorm
from rollout.engine.models.scope import Scope
from rollout.kernels.layout import RopeStyle


def build(model: Scope) -> Decoder:
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    rope = layer.config.rope_parameters
    style = RopeStyle(
        growth=float(rope["llama_4_scaling_beta"]), period=rope["original_max_position_embeddings"]
    )
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(layer / "self_attn", index, layer.config.sliding_window, rope_style=style),
        RMSNorm(layer / "post_attention_layernorm"),
        GatedMLP(layer / "mlp"),
    )
