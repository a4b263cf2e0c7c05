"""Qwen1.5-MoE and Qwen2-MoE: Qwen2 with an MoE and a gated shared expert in all or some layers."""

from rollout.engine.models.layers import Attention, Block, Decoder, GatedMLP, MoE, RMSNorm
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import window_by_layer_type


def build(model: Scope) -> Decoder:
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    window = window_by_layer_type(layer.config, index)
    return Block(
        RMSNorm(layer / "input_layernorm"),
        Attention(layer / "self_attn", index, window, qkv_bias=layer.config.qkv_bias),
        RMSNorm(layer / "post_attention_layernorm"),
        _mlp(layer / "mlp", index),
    )


def _mlp(mlp: Scope, index: int) -> GatedMLP | MoE:
    config, experts = mlp.config, mlp.config.num_experts
    if not experts or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return GatedMLP(mlp)
    return MoE(
        mlp,
        experts,
        config.moe_intermediate_size,
        normalise=config.norm_topk_prob,
        shared=GatedMLP(mlp / "shared_expert", inner=config.shared_expert_intermediate_size),
        shared_gate=True,
    )
