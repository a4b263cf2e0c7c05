"""Reads a PEFT LoRA adapter's factors, from its folder or from a live model, without PEFT."""

import json
import math
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from rollout.errors import WeightError
from rollout.weights.entry import Reader, name_list, whole
from rollout.weights.modules import is_lora_layer, unmerged_adapters
from rollout.weights.names import plain_name

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
_FACTOR = re.compile(r"(.*)\.lora_([AB])\.weight")
# Settings under which an adapter is more than two factors per weight.
_MUST_BE_UNSET = (
    "use_dora", "use_qalora", "lora_bias", "modules_to_save", "trainable_token_indices",
    "target_parameters", "layer_replication", "alora_invocation_tokens", "arrow_config",
    "use_bdlora", "fan_in_fan_out",
)  # fmt: skip
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq")


class Factors(NamedTuple):
    """They add `scale * up @ down` to a weight."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class Lora(dict[str, list[Factors]]):
    """By the name of the weight. A live model may have several adapters active."""


def read_lora(source: object) -> Lora:
    if isinstance(source, Lora):
        lora = source
    elif isinstance(source, nn.Module):
        _check_live_configs(source)
        lora = module_lora(source)
    elif isinstance(source, str | os.PathLike):
        lora = _folder_lora(Path(source).expanduser())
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
        if not is_lora_layer(layer):
            continue
        for adapter in unmerged_adapters(layer, f"{name}."):
            if adapter not in layer.lora_A or layer.lora_bias.get(adapter):
                raise WeightError(f"the adapter on {name} is not plain LoRA on a linear layer")
            down, up = read(layer.lora_A[adapter].weight), read(layer.lora_B[adapter].weight)
            factors = Factors(down, up, layer.scaling[adapter])
            lora.setdefault(plain_name(f"{name}.weight".lstrip(".")), []).append(factors)
    return lora


def _check_live_configs(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(configs := vars(module).get("peft_config"), dict):
            for config in configs.values():
                _check_config(config.to_dict())


def _check_config(config: dict[str, Any]) -> None:
    if config.get("peft_type") != "LORA":
        raise WeightError(
            f"the adapter's peft_type is {config.get('peft_type')}; LORA is supported"
        )
    refused = [name for name in _MUST_BE_UNSET if config.get(name)]
    refused += ["bias"] * (config.get("bias", "none") != "none")
    start = str(config.get("init_lora_weights")).lower()
    refused += [f"init_lora_weights={start!r}"] * start.startswith(_CHANGE_THE_BASE)
    if refused:
        raise WeightError(
            f"the adapter sets {', '.join(refused)}, which only a merged one can have; "
            "pass the PEFT model to update_weights instead"
        )


def _folder_lora(folder: Path) -> Lora:
    try:
        config, tensors = json.loads((folder / _CONFIG).read_bytes()), load_file(folder / _TENSORS)
    except (OSError, ValueError, SafetensorError) as error:
        raise WeightError(f"{folder} has no readable {_CONFIG} and {_TENSORS}: {error}") from error
    _check_config(config)
    pairs: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        found = _FACTOR.fullmatch(name)
        pairs[plain_name(found[1] if found else name)][found[2] if found else ""] = tensor
    if odd := [name for name, pair in pairs.items() if pair.keys() != {"A", "B"}]:
        raise WeightError(f"in {folder} these are not a pair of LoRA factors: {name_list(odd)}")
    return Lora(
        (f"{name}.weight", [Factors(pair["A"], pair["B"], _scale(config, name, len(pair["A"])))])
        for name, pair in pairs.items()
    )


def _scale(config: dict[str, Any], name: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", name))
    alpha = next(alphas, config.get("lora_alpha", 8))
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))
