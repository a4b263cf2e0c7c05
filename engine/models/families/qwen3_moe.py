"""Qwen3-MoE: Qwen3 with an MoE in all or some of its layers."""

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, MoE, RMSNorm
from rollout.engine.models.scope import Scope


def build(model: Scope) -> Decoder:
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    window, bias = layer.config.sliding_window, layer.config.attention_bias
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(layer / "self_attn", index, window, bias=bias, qk_norm=RMSNorm),
        RMSNorm(layer / "post_attention_layernorm"),
        _mlp(layer / "mlp", index),
    )


def _mlp(mlp: Scope, index: int) -> GatedMLP | MoE:
    config, experts = mlp.config, mlp.config.num_experts
    if not experts or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return GatedMLP(mlp)
    return MoE(mlp, experts, config.moe_intermediate_size, normalise=config.norm_topk_prob)
