"""Phi-3, Phi-4 and Phi-4-mini: Mistral, with fused tensors in the checkpoint."""

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, RMSNorm
from rollout.engine.models.scope import Scope


def build(model: Scope) -> Decoder:
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    window = layer.config.sliding_window
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(layer / "self_attn", index, window, fused=True, partial_rope=True),
        RMSNorm(layer / "post_attention_layernorm"),
        GatedMLP(layer / "mlp", fused=True),
    )
