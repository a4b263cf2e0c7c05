"""Llama, and the models that use its architecture, such as SmolLM2."""

from typing import Any

from rollout.engine.models.declaration import Traits, declare_decoder
from rollout.engine.models.layers import Decoder
from rollout.weights.store import WeightStore


def build(config: Any, layout: WeightStore) -> Decoder:
    traits = Traits(
        windows=[None] * config.num_hidden_layers,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
    return declare_decoder(config, layout, traits)
