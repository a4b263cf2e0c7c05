"""Qwen3-MoE: Qwen3 with a mixture of experts in all or some of its layers."""

from typing import Any

from rollout.engine.models.declaration import Experts, Traits, declare_decoder
from rollout.engine.models.layers import Decoder
from rollout.weights.store import WeightStore


def build(config: Any, layout: WeightStore) -> Decoder:
    layers = range(config.num_hidden_layers)
    sparse = {each for each in layers if (each + 1) % config.decoder_sparse_step == 0}
    experts = Experts(
        count=config.num_experts,
        inner=config.moe_intermediate_size,
        layers=sparse - set(config.mlp_only_layers) if config.num_experts else (),
        normalise=config.norm_topk_prob,
    )
    traits = Traits(
        windows=[config.sliding_window] * len(layers),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        head_norm=True,
        experts=experts,
    )
    return declare_decoder(config, layout, traits)
