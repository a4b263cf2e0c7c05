"""GraniteMoe: a mixture of experts in every layer, and four constant factors."""

from typing import Any

from rollout.engine.models.declaration import Experts, Traits, declare_decoder
from rollout.engine.models.layers import Decoder
from rollout.weights.store import WeightStore


def build(config: Any, layout: WeightStore) -> Decoder:
    layers = range(config.num_hidden_layers)
    traits = Traits(
        windows=[None] * len(layers),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        experts=Experts(config.num_local_experts, config.intermediate_size, layers),
        embedding_scale=config.embedding_multiplier,
        score_scale=config.attention_multiplier,
        residual_scale=config.residual_multiplier,
        logit_scale=1 / config.logits_scaling,
    )
    return declare_decoder(config, layout, traits)
