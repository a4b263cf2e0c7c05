"""Qwen2 and Qwen2.5: biases on queries, keys and values."""

from typing import Any

from rollout.engine.models.declaration import Traits, declare_decoder, windows_by_layer_type
from rollout.engine.models.layers import Decoder
from rollout.weights.store import WeightStore


def build(config: Any, layout: WeightStore) -> Decoder:
    traits = Traits(windows=windows_by_layer_type(config), qkv_bias=True)
    return declare_decoder(config, layout, traits)
