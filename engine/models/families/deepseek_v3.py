"""DeepSeek-V3, Moonlight and GLM-4.7-Flash: MLA, and after some dense layers an MoE with a sigmoid
router and shared experts."""

from rollout.engine.models.layers import (
    Block,
    Decoder,
    GatedMLP,
    LatentAttention,
    MoE,
    RMSNorm,
    SigmoidRouter,
)
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import require_values


def build(model: Scope) -> Decoder:
    require_values(model.config, moe_layer_freq=1)
    return Decoder(model, _block)


def _block(layer: Scope, index: int) -> Block:
    if layer.config.model_type == "glm4_moe_lite":
        is_sparse = layer.config.mlp_layer_types[index] == "sparse"
    else:
        is_sparse = index >= layer.config.first_k_dense_replace
    return Block(
        RMSNorm(layer / "input_layernorm"),
        LatentAttention(layer / "self_attn", index),
        RMSNorm(layer / "post_attention_layernorm"),
        moe(layer / "mlp") if is_sparse else GatedMLP(layer / "mlp"),
    )


def moe(mlp: Scope) -> MoE:
    config, inner = mlp.config, mlp.config.moe_intermediate_size
    return MoE(
        mlp,
        config.n_routed_experts,
        inner,
        normalise=bool(config.norm_topk_prob),
        sigmoid=SigmoidRouter(mlp / "gate"),
        shared=GatedMLP(mlp / "shared_experts", inner=inner * config.n_shared_experts),
    )
