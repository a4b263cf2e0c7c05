"""Reads a PEFT LoRA adapter's factors, from its folder or from a live model, without PEFT."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from rollout.errors import WeightError
from rollout.weights.checkpoint import stored_entries
from rollout.weights.entry import Entry, Reader, name_list, whole
from rollout.weights.files import ADAPTER_CONFIG, adapter_tensors_file, read_json
from rollout.weights.modules import adapted_name, headed_model_in, lora_adapters
from rollout.weights.names import is_used, plain_name
from rollout.weights.peft_settings import (
    HOW_TO_MERGE,
    check_live_settings,
    check_settings,
    is_peft_layer,
)

_FACTOR = re.compile(r"(.*)\.lora_([AB])\.weight")


class Factors(NamedTuple):
    """They add `scale * lora_b @ lora_a` to a weight."""

    lora_a: Tensor  # [rank, inputs]
    lora_b: Tensor  # [outputs, rank]
    scale: float


class Lora(dict[str, list[Factors]]):
    """By the name of the weight. A live model may have several adapters active."""


def read_lora(source: object) -> Lora:
    if isinstance(source, Lora):
        lora = source
    elif isinstance(source, nn.Module):
        check_live_settings(source, "adapter")
        lora = module_lora(headed_model_in(source) or source)
    elif isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser()
        check_settings(config := read_json(folder / ADAPTER_CONFIG), "adapter")
        lora = stored_lora(config, stored_entries(adapter_tensors_file(folder)), folder)
    else:
        kind = type(source).__name__
        raise WeightError(f"an adapter comes from a PEFT model or its folder, not from a {kind}")
    if not lora:
        raise WeightError("the source has no LoRA adapter that is active and unmerged")
    return lora


def module_lora(module: nn.Module, read: Reader = whole) -> Lora:
    lora = Lora()
    layer: Any
    for name, layer in module.named_modules():
        prefix = f"{name}.".lstrip(".")
        is_adapted = is_peft_layer(layer) and is_used(plain_name(prefix))
        for adapter in lora_adapters(layer, prefix) if is_adapted else ():
            if adapter not in layer.lora_A:
                raise WeightError(
                    f"the adapter on {name} is not plain LoRA on a linear layer; {HOW_TO_MERGE}"
                )
            lora_a, lora_b = read(layer.lora_A[adapter].weight), read(layer.lora_B[adapter].weight)
            factors = Factors(lora_a, lora_b, layer.scaling[adapter])
            lora.setdefault(adapted_name(layer, prefix), []).append(factors)
    return lora


def stored_lora(config: dict[str, Any], entries: Mapping[str, Entry], where: object) -> Lora:
    """From settings that `check_settings` allows, and tensors under the names that PEFT saves."""
    pairs: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for stored, entry in entries.items():
        if is_used(entry.name):
            name = stored.removeprefix("base_model.model.")  # As `alpha_pattern` has it.
            found = _FACTOR.fullmatch(name) if len(entry.shape) == 2 else None
            name, factor = found.groups() if found and all(entry.shape) else (entry.name, "")
            pairs[name][factor] = entry.load()
    if odd := [name for name, pair in pairs.items() if pair.keys() != {"A", "B"}]:
        raise WeightError(f"in {where} these are not a pair of LoRA factors: {name_list(odd)}")
    lora = Lora()
    for name, pair in pairs.items():
        scale = _scale(config, name, len(pair["A"]))
        lora[plain_name(f"{name}.weight")] = [Factors(pair["A"], pair["B"], scale)]
    return lora


def _scale(config: dict[str, Any], name: str, rank: int) -> float:
    try:
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = (alpha for each, alpha in patterns if re.fullmatch(rf"(.*\.)?({each})", name))
        alpha = next(alphas, config.get("lora_alpha", 8))
        return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
    except (TypeError, AttributeError, OverflowError, re.error) as error:
        raise WeightError(f"the adapter has a bad lora_alpha or alpha_pattern: {error}") from error
