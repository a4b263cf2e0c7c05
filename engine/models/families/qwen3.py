"""Qwen3: a norm on each query and key head."""

from typing import Any

from rollout.engine.models.declaration import Traits, declare_decoder, windows_by_layer_type
from rollout.engine.models.layers import Decoder
from rollout.weights.store import WeightStore


def build(config: Any, layout: WeightStore) -> Decoder:
    traits = Traits(
        windows=windows_by_layer_type(config),
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        head_norm=True,
    )
    return declare_decoder(config, layout, traits)
