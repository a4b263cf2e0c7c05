"""Qwen3.5, dense and MoE, and Qwen3-Next: gated delta nets, with gated attention between them."""

from rollout.engine.models.layers import (
    Attention,
    Block,
    Decoder,
    GatedDeltaNet,
    GatedMLP,
    MoE,
    RMSNorm,
)
from rollout.engine.models.scope import Scope
from rollout.errors import ModelError


def build(model: Scope) -> Decoder:
    if unknown := set(model.config.layer_types) - {"linear_attention", "full_attention"}:
        raise ModelError(f"layer_types {sorted(unknown)} are not supported")
    if getattr(model.config, "attn_output_gate", True) is False:
        raise ModelError("attn_output_gate=False is not supported")
    return Decoder(model, _block, norm=_norm)


def mtp_block(layer: Scope) -> Block:
    """Of the checkpoint's layer for multi-token prediction."""
    return _block(layer, 0, "full_attention")


def _block(layer: Scope, index: int, kind: str | None = None) -> Block:
    return Block(
        _norm(layer / "input_layernorm"),
        _attention(layer, index, kind or layer.config.layer_types[index]),
        _norm(layer / "post_attention_layernorm"),
        _mlp(layer / "mlp", index),
    )


def _attention(layer: Scope, index: int, kind: str) -> Attention | GatedDeltaNet:
    config = layer.config
    if kind == "linear_attention":
        is_next = config.model_type == "qwen3_next"
        return GatedDeltaNet(layer / "linear_attn", index, by_key_head=is_next)
    return Attention(
        layer / "self_attn",
        index,
        bias=config.attention_bias,
        qk_norm=_norm,
        partial_rope=True,
        gated=True,
    )


def _mlp(mlp: Scope, index: int) -> GatedMLP | MoE:
    config, is_sparse, normalise = mlp.config, mlp.config.model_type == "qwen3_5_moe_text", True
    if config.model_type == "qwen3_next":
        is_due = (index + 1) % config.decoder_sparse_step == 0
        is_sparse = config.num_experts and is_due and index not in config.mlp_only_layers
        normalise = config.norm_topk_prob
    if not is_sparse:
        return GatedMLP(mlp)
    shared = GatedMLP(mlp / "shared_expert", inner=config.shared_expert_intermediate_size)
    return MoE(
        mlp,
        config.num_experts,
        config.moe_intermediate_size,
        normalise=normalise,
        shared=shared,
        shared_gate=True,
    )


def _norm(scope: Scope, width: int | None = None) -> RMSNorm:
    return RMSNorm(scope, width, offset=1.0)
