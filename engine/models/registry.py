"""Finds the family that a transformers config belongs to."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from rollout import checks
from rollout.engine.models.declaration import require_unset
from rollout.engine.models.families import (
    gemma3,
    granitemoe,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_moe,
)
from rollout.engine.models.layers import Decoder
from rollout.errors import ModelError
from rollout.weights.store import WeightStore

FAMILIES: Mapping[str, Callable[[Any, WeightStore], Decoder]] = MappingProxyType(
    {
        "gemma3_text": gemma3.build,
        "granitemoe": granitemoe.build,
        "llama": llama.build,
        "mistral": mistral.build,
        "mixtral": mixtral.build,
        "phi3": phi3.build,
        "qwen2": qwen2.build,
        "qwen3": qwen3.build,
        "qwen3_moe": qwen3_moe.build,
    }
)

# Settings that change the mathematics of any family, and that none implements.
_MUST_BE_UNSET = ("quantization_config", "per_layer_config", "rope_interleaved")
_SIZES = (
    "hidden_size", "intermediate_size", "max_position_embeddings", "num_attention_heads",
    "num_hidden_layers", "num_key_value_heads", "vocab_size",
)  # fmt: skip


def check_model_type(model_type: object) -> None:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ModelError(f"model_type={model_type!r} is not supported; {', '.join(FAMILIES)} are")


def build_model(config: Any, layout: WeightStore) -> Decoder:
    check_model_type(config.model_type)
    if config.architectures and not any("ForCausalLM" in name for name in config.architectures):
        raise ModelError(f"architectures={config.architectures} has no causal language model")
    settings = config.to_dict()
    require_unset(settings, _MUST_BE_UNSET)
    if settings.get("is_causal") is False:
        raise ModelError("is_causal=False is not supported")
    for name in _SIZES:
        checks.integer(name, getattr(config, name), 1, ModelError)
    return FAMILIES[config.model_type](config, layout)
