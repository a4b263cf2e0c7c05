"""GLM-4: interleaved RoPE on half of each head. GLM-4-0414 adds a norm to each layer's outputs."""

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, RMSNorm
from rollout.engine.models.scope import Scope
from rollout.kernels.layout import RopeStyle


def build(model: Scope) -> Decoder:
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    is_0414 = layer.config.model_type == "glm4"
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(
            layer / "self_attn",
            index,
            qkv_bias=layer.config.attention_bias,
            partial_rope=True,
            rope_style=RopeStyle(interleaved=True),
        ),
        RMSNorm(layer / "post_attention_layernorm"),
        GatedMLP(layer / "mlp", fused=True),
        attention_output_norm=RMSNorm(layer / "post_self_attn_layernorm") if is_0414 else None,
        mlp_output_norm=RMSNorm(layer / "post_mlp_layernorm") if is_0414 else None,
    )
