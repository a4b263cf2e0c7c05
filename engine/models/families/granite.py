"""Granite, dense and MoE: Llama with four constant factors."""

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, MoE, RMSNorm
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
        _mlp(layer / "mlp"),
        residual_scale=config.residual_multiplier,
    )


def _mlp(mlp: Scope) -> GatedMLP | MoE:
    if mlp.config.model_type == "granite":
        return GatedMLP(mlp, bias=mlp.config.mlp_bias)
    return MoE(mlp, mlp.config.num_local_experts, mlp.config.intermediate_size)
