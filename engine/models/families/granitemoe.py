"""GraniteMoe: an MoE in every layer, and four constant factors."""

from rollout.engine.models.layers import Attention, Block, Decoder, MoE, RMSNorm
from rollout.engine.models.scope import Scope


def build(model: Scope) -> Decoder:
    multiplier, divisor = model.config.embedding_multiplier, model.config.logits_scaling
    return Decoder(model, _block, embedding_scale=multiplier, logit_scale=1 / divisor)


def _block(layer: Scope, index: int) -> Block:
    config, scaling = layer.config, layer.config.attention_multiplier
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(layer / "self_attn", index, bias=config.attention_bias, scaling=scaling),
        RMSNorm(layer / "post_attention_layernorm"),
        MoE(layer / "mlp", config.num_local_experts, config.intermediate_size),
        residual_scale=config.residual_multiplier,
    )
