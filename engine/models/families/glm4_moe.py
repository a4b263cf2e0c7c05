"""GLM-4.5, 4.6 and 4.7: grouped-query attention, with DeepSeek-V3's MoE."""

from rollout.engine.models.families.deepseek_v3 import moe
from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, RMSNorm
from rollout.engine.models.scope import Scope


def build(model: Scope) -> Decoder:
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    config = layer.config
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(
            layer / "self_attn",
            index,
            qkv_bias=config.attention_bias,
            qk_norm=RMSNorm if config.use_qk_norm else None,
            partial_rope=True,
        ),
        RMSNorm(layer / "post_attention_layernorm"),
        GatedMLP(layer / "mlp") if index < config.first_k_dense_replace else moe(layer / "mlp"),
    )
