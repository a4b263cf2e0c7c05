"""Finds the family that a transformers config belongs to."""

import copy
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from rollout import checks
from rollout.engine.models.families import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm4,
    glm4_moe,
    gpt_oss,
    granite,
    llama,
    ministral,
    ministral3,
    mistral,
    mixtral,
    nemotron_h,
    olmo2,
    phi3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from rollout.engine.models.layers import Decoder
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import is_block_fp8, require_unset, scalar_head
from rollout.errors import ModelError

FAMILIES: Mapping[str, Callable[[Scope], Decoder]] = MappingProxyType(
    {
        "deepseek_v3": deepseek_v3.build,
        "gemma3_text": gemma3.build,
        "gemma4_text": gemma4.build,
        "gemma4_unified_text": gemma4.build,
        "glm": glm4.build,
        "glm4": glm4.build,
        "glm4_moe": glm4_moe.build,
        "glm4_moe_lite": deepseek_v3.build,
        "gpt_oss": gpt_oss.build,
        "granite": granite.build,
        "granitemoe": granite.build,
        "llama": llama.build,
        "ministral": ministral.build,
        "ministral3": ministral3.build,
        "mistral": mistral.build,
        "mixtral": mixtral.build,
        "nemotron_h": nemotron_h.build,
        "olmo2": olmo2.build,
        "olmo3": olmo2.build,
        "phi3": phi3.build,
        "qwen2": qwen2.build,
        "qwen2_moe": qwen2_moe.build,
        "qwen3": qwen3.build,
        "qwen3_5_moe_text": qwen3_5.build,
        "qwen3_5_text": qwen3_5.build,
        "qwen3_moe": qwen3_moe.build,
        "qwen3_next": qwen3_5.build,
        "smollm3": smollm3.build,
    }
)
MULTIMODAL = ("gemma3", "gemma4", "gemma4_unified", "llava", "mistral3", "qwen3_5", "qwen3_5_moe")
"""Given only text, these compute what the model of their `text_config` does."""

# What `per_layer_config` may set, in the families that read it.
_BY_LAYER: Mapping[object, set[str]] = {gemma4.build: {"head_dim", "num_key_value_heads"}}
_SIZES = (
    "hidden_size", "max_position_embeddings", "num_attention_heads", "num_hidden_layers",
    "vocab_size",
)  # fmt: skip


def check_model_type(model_type: object) -> None:
    if model_type not in (known := sorted((*FAMILIES, *MULTIMODAL))):
        raise ModelError(
            f"model_type={model_type!r} is not supported; {', '.join(known)} are. A new family is "
            "one short file in engine/models/families/ and a row in engine/models/registry.py: "
            'see "Adding a family" in docs/models.md'
        )


def text_config(config: Any) -> Any:
    """Of a multimodal model, a copy with what the outer config decides. Any other is its own."""
    if config.model_type not in MULTIMODAL:
        return config
    _check_head(config, "Generation")
    text = copy.deepcopy(config.text_config)
    if quantisation := getattr(config, "quantization_config", None):
        text.quantization_config = quantisation
    text.architectures, text.name_or_path = None, config.name_or_path
    text.tie_word_embeddings = getattr(config, "tie_word_embeddings", False)
    if scalar_head(config):
        text.architectures, text.num_labels = config.architectures, config.num_labels
        text.token_classification_bias = getattr(config, "token_classification_bias", True)
    return text


def live_config(model: Any) -> Any:
    """A config's `architectures` are those of a checkpoint, which may have had another head."""
    config = copy.deepcopy(model.config)
    if "lm_head" not in model._modules and "score" in model._modules:
        has_bias = any(name.endswith("bias") for name, _ in model.score.named_parameters())
        config.architectures = [f"For{'Token' if has_bias else 'Sequence'}Classification"]
        config.token_classification_bias = has_bias
    elif "lm_head" in model._modules and scalar_head(config):
        config.architectures = None
    return config


def build_model(
    config: Any, dtype: torch.dtype = torch.float32, tp_size: int = 1, *, fp8_weights: bool = False
) -> Decoder:
    """Checks the config, and returns the layers and their weights' specs. It allocates nothing."""
    try:
        _check_config(config := text_config(config))
        with torch.device("cpu"):  # For RoPE's frequencies, whatever the caller's default is.
            return FAMILIES[config.model_type](Scope(config, dtype, tp_size, fp8_weights))
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"the config has a missing or unusable setting: {error!r}") from error


def _check_head(config: Any, language_model: str) -> None:
    if scalar_head(config):
        if config.num_labels != 1:
            raise ModelError(
                f"a model {scalar_head(config)} runs as a reward or value model, so it needs "
                f"num_labels=1, not {config.num_labels}"
            )
    elif config.architectures and not any(language_model in each for each in config.architectures):
        raise ModelError(
            f"architectures={config.architectures} has no causal language model, and no model for "
            "sequence or token classification"
        )


def _check_config(config: Any) -> None:
    check_model_type(config.model_type)
    _check_head(config, "ForCausalLM")
    require_unset(config, "rope_interleaved")
    by_layer = {
        name for each in (config.to_dict().get("per_layer_config") or {}).values() for name in each
    }
    if others := by_layer.difference(_BY_LAYER.get(FAMILIES[config.model_type], ())):
        raise ModelError(
            f"the config's per_layer_config sets {sorted(others)}, which is not supported"
        )
    is_block_fp8(config)
    if config.to_dict().get("is_causal") is False:
        raise ModelError("is_causal=False is not supported")
    for name in _SIZES:
        checks.integer(name, getattr(config, name), 1, ModelError)
