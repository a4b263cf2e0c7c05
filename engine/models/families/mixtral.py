"""Mixtral: Mistral with a mixture of experts in every layer."""

from typing import Any

from rollout.engine.models.declaration import Experts, Traits, declare_decoder
from rollout.engine.models.layers import Decoder
from rollout.weights.store import WeightStore


def build(config: Any, layout: WeightStore) -> Decoder:
    layers = range(config.num_hidden_layers)
    experts = Experts(config.num_local_experts, config.intermediate_size, layers)
    traits = Traits(windows=[config.sliding_window] * len(layers), experts=experts)
    return declare_decoder(config, layout, traits)
