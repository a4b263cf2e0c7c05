"""Gemma 3's text models: sliding and global layers with a rotation each, and norms all round."""

from typing import Any

from rollout.engine.models.declaration import (
    Traits,
    declare_decoder,
    require_unset,
    windows_by_layer_type,
)
from rollout.engine.models.layers import Decoder
from rollout.weights.store import WeightStore

_MUST_BE_UNSET = (
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)


def build(config: Any, layout: WeightStore) -> Decoder:
    require_unset(config.to_dict(), _MUST_BE_UNSET)
    traits = Traits(
        windows=windows_by_layer_type(config),
        rotations=[config.rope_parameters[kind] for kind in config.layer_types],
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        activation_setting="hidden_activation",
        head_norm=True,
        output_norms=True,
        gain_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        score_scale=config.query_pre_attn_scalar**-0.5,
    )
    return declare_decoder(config, layout, traits)
