"""Nemotron-H and Nemotron 3: each block is Mamba2, attention with no RoPE, an MLP or an MoE."""

import math
from functools import partial

from rollout.engine.models.layers import (
    Attention,
    Decoder,
    Experts,
    Mamba2,
    MoE,
    OneLayerBlock,
    RMSNorm,
    SigmoidRouter,
    SquaredReluMLP,
)
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import require_unset, require_values
from rollout.errors import ModelError


def build(model: Scope) -> Decoder:
    require_unset(model.config, "sliding_window", "mlp_bias")
    require_values(
        model.config,
        mamba_hidden_act="silu",
        mlp_hidden_act="relu2",
        time_step_limit=(0, math.inf),
        use_conv_bias=True,
    )
    return Decoder(model, _block, norm=_norm)


def _block(layer: Scope, index: int) -> OneLayerBlock:
    return OneLayerBlock(_norm(layer / "norm"), _mixer(layer / "mixer", index))


def _mixer(mixer: Scope, index: int) -> Attention | Mamba2 | MoE | SquaredReluMLP:
    config = mixer.config
    match kind := config.layer_types[index]:
        case "linear_attention":
            return Mamba2(mixer, index, eps=config.layer_norm_epsilon)
        case "full_attention":
            return Attention(mixer, index, rotates=False)
        case "mlp":
            return SquaredReluMLP(mixer, config.intermediate_size)
        case "moe":
            return _moe(mixer)
    raise ModelError(f"layers_block_type has {kind!r}, which is not supported")


def _moe(mixer: Scope) -> MoE:
    config, shared = mixer.config, mixer.config.moe_shared_expert_intermediate_size
    return MoE(
        mixer,
        config.n_routed_experts,
        config.moe_intermediate_size,
        experts=partial(Experts, activation="relu2", width=config.moe_latent_size),
        normalise=config.norm_topk_prob,
        sigmoid=SigmoidRouter(mixer / "gate"),
        shared=SquaredReluMLP(mixer / "shared_experts", shared),
        latent=config.moe_latent_size,
    )


def _norm(scope: Scope) -> RMSNorm:
    return RMSNorm(scope, eps=scope.config.layer_norm_epsilon)
