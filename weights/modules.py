"""Reads the weights of a live module, as its forward pass would use them.

PEFT's layers are recognised by their attributes, so PEFT need not be installed. The tensors of an
adapter that is not recognised keep their own names, which the update then refuses.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rollout.errors import WeightError
from rollout.weights.entry import Entry, Reader, tensor_entry, whole


def module_entries(module: nn.Module, read: Reader = whole, *, merge: bool = True) -> list[Entry]:
    """A parameter that two layers share is listed once, under its first name.

    Without `merge`, LoRA adapters are left out.
    """
    return list(_walk(module, "", set(), read, merge))


def _walk(module: Any, prefix: str, seen: set[int], read: Reader, merge: bool) -> Iterator[Entry]:
    children = dict(module.named_children())  # Wrappers forward attributes, but not children.
    if is_lora_layer(module):
        if merge and (adapters := unmerged_adapters(module, prefix)):
            yield from _merged_entries(module, prefix, adapters, read)
        else:
            yield from _walk(module.base_layer, prefix, seen, read, merge)
    elif {"modules_to_save", "original_module"} <= children.keys():
        active = [] if module.disable_adapters else module.active_adapters
        copies = [module.modules_to_save[name] for name in active if name in module.modules_to_save]
        yield from _walk(copies[0] if copies else module.original_module, prefix, seen, read, merge)
    else:
        for name, parameter in module.named_parameters(recurse=False):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield tensor_entry(prefix + name, parameter, read)
        for name, child in children.items():
            yield from _walk(child, f"{prefix}{name}.", seen, read, merge)


def is_lora_layer(module: nn.Module) -> bool:
    return {"lora_A", "base_layer"} <= module._modules.keys()


def unmerged_adapters(layer: Any, prefix: str) -> list[str]:
    if layer.merged and layer.disable_adapters:
        raise WeightError(
            f"{prefix[:-1]} has a merged but disabled adapter; call unmerge_adapter()"
        )
    if layer.merged or layer.disable_adapters:
        return []
    adapters = [name for name in layer.active_adapters if name in layer.scaling]
    if any(name in layer.lora_variant for name in adapters) or hasattr(layer, "parameter_name"):
        raise WeightError(
            f"{prefix[:-1]} has a LoRA variant such as DoRA, and only plain LoRA is merged on the "
            "way; call merge_adapter() before the update and unmerge_adapter() after it"
        )
    return adapters


def _merged_entries(layer: Any, prefix: str, adapters: list[str], read: Reader) -> Iterator[Entry]:
    def wide(tensor: Tensor) -> Tensor:
        return read(tensor).float()

    def weight_change(name: str) -> Tensor:
        if name in layer.lora_embedding_A:
            return (wide(layer.lora_embedding_B[name]) @ wide(layer.lora_embedding_A[name])).T
        return wide(layer.lora_B[name].weight) @ wide(layer.lora_A[name].weight)

    def merged_weight() -> Tensor:
        total = wide(base.weight)
        with torch.autocast(total.device.type, enabled=False):
            for name in adapters:
                total = total + weight_change(name) * layer.scaling[name]
        return total

    base = layer.get_base_layer()
    if any(layer.lora_bias.get(name) for name in adapters):
        raise WeightError(f"{prefix[:-1]} has lora_bias; call merge_adapter() before the update")
    for name, parameter in base.named_parameters():
        entry = tensor_entry(prefix + name, parameter, read)
        yield replace(entry, load=merged_weight) if name == "weight" else entry
