"""Mistral: an optional sliding window, the same in every layer."""

from typing import Any

from rollout.engine.models.declaration import Traits, declare_decoder
from rollout.engine.models.layers import Decoder
from rollout.weights.store import WeightStore


def build(config: Any, layout: WeightStore) -> Decoder:
    traits = Traits(windows=[config.sliding_window] * config.num_hidden_layers)
    return declare_decoder(config, layout, traits)
