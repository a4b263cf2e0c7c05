"""Reads the weights of a live module, as its forward pass would use them.

PEFT's layers are recognised by their attributes, so PEFT need not be installed. The tensors of an
adapter that is not recognised keep their own names, which the update then refuses.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rollout.errors import WeightError
from rollout.weights.entry import Entry, Reader, tensor_entry, whole
from rollout.weights.names import is_stored_buffer, plain_name
from rollout.weights.peft_settings import applied_adapters, is_peft_layer


def module_entries(module: nn.Module, read: Reader = whole, *, merge: bool = True) -> list[Entry]:
    """A parameter that two layers share is listed once, unless PEFT has wrapped one of them.

    Without `merge`, adapters are left out.
    """
    return list(_walk(module, "", set(), read, merge))


def headed_model_in(module: nn.Module) -> Any:
    """The transformers model inside any wrappers: a language model if there is one, or else a
    reward or value model, or None."""
    models = [
        each
        for each in module.modules()
        if "model" in each._modules and hasattr(getattr(each, "config", None), "model_type")
    ]
    return next((m for head in ("lm_head", "score") for m in models if head in m._modules), None)


def policy_entries(module: nn.Module, *, merge: bool = True) -> list[Entry]:
    """As `module_entries`, but without the value heads in and around a language model."""
    policy = headed_model_in(module)
    if policy is None or "lm_head" not in policy._modules:
        return module_entries(module, merge=merge)
    return _without_value_heads(module, policy, merge)


def _without_value_heads(module: nn.Module, policy: nn.Module, merge: bool) -> list[Entry]:
    """All else beside the policy is kept under its own name, so that the update refuses it."""
    own = [module._modules[name] for name in ("model", "lm_head")] if module is policy else []
    heads = [each for each in module.children() if each not in own and _is_value_head(each)]
    left_out = {part for each in heads if policy not in each.modules() for part in each.modules()}
    entries, seen = [], set[int]()
    for name, child in module.named_children():
        if policy in child.modules():
            entries += _without_value_heads(child, policy, merge)
        elif child in own or child not in left_out:
            entries += _walk(child, f"{name}.", seen, whole, merge)
    return entries + [tensor_entry(*each) for each in module.named_parameters(recurse=False)]


def _is_value_head(module: nn.Module) -> bool:
    """Whether its last linear layer has one output. It may be a whole critic."""
    linears = [each for each in module.modules() if isinstance(each, nn.Linear)]
    return bool(linears) and linears[-1].out_features == 1


def are_tied(embedding: nn.Module, head: nn.Module) -> bool:
    """Whether `module_entries` lists one weight for the two."""
    ends = embedding, head
    if any(is_peft_layer(module) for each in ends for module in each.modules()):
        return False
    first, second = ({id(parameter) for parameter in each.parameters()} for each in ends)
    return first == second


def lora_adapters(layer: Any, prefix: str) -> list[str]:
    """The adapters that a PEFT layer applies, all of which must be plain LoRA."""
    adapters = _checked_adapters(layer, prefix)
    for name in adapters:
        # MiCA is a variant only in that it freezes one factor.
        variant = getattr(layer, "lora_variant", {}).get(name)
        is_variant = variant is not None and not type(variant).__name__.startswith("MiCA")
        is_lora = "lora_A" in layer._modules and "lora_E" not in layer._modules
        if not is_lora or is_variant or layer.lora_bias.get(name):
            raise WeightError(f"the adapter on {prefix[:-1] or 'this layer'} is not plain LoRA")
    return adapters


def adapted_name(layer: Any, prefix: str) -> str:
    return plain_name(prefix + getattr(layer, "parameter_name", "weight"))


def _walk(module: Any, prefix: str, seen: set[int], read: Reader, merge: bool) -> Iterator[Entry]:
    children = dict(module.named_children())  # Wrappers forward attributes, but not children.
    if is_peft_layer(module):
        yield from _peft_entries(module, prefix, read, merge)
    elif "token_adapter" in children:
        yield from _walk(module.token_adapter, prefix, seen, read, merge)
    elif {"modules_to_save", "original_module"} <= children.keys():
        active = [] if module.disable_adapters else module.active_adapters
        copies = [module.modules_to_save[name] for name in active if name in module.modules_to_save]
        yield from _walk(
            copies[0] if copies else module.original_module, prefix, set(), read, merge
        )
    else:
        for name, parameter in module.named_parameters(recurse=False):
            if id(parameter) not in seen:
                seen.add(id(parameter))
                yield tensor_entry(prefix + name, parameter, read)
        for name, buffer in module.named_buffers(recurse=False):
            if is_stored_buffer(name):
                yield tensor_entry(prefix + name, buffer)
        for name, child in children.items():
            yield from _walk(child, f"{prefix}{name}.", seen, read, merge)


def _peft_entries(layer: Any, prefix: str, read: Reader, merge: bool) -> Iterator[Entry]:
    """The base layer may be another PEFT layer: each adapts one parameter of the experts."""
    if "trainable_tokens_delta" in layer._modules:
        adapters, apply = _checked_adapters(layer, prefix), _with_trained_tokens
    else:
        adapters, apply = lora_adapters(layer, prefix), _with_lora
    for entry in _walk(layer.base_layer, prefix, set(), read, merge):
        if merge and adapters and entry.name == adapted_name(layer, prefix):
            entry = replace(entry, load=partial(apply, entry.load, layer, adapters, read))
        yield entry


def _checked_adapters(layer: Any, prefix: str) -> list[str]:
    if layer.merged and layer.disable_adapters:
        raise WeightError(
            f"{prefix[:-1]} has a merged but disabled adapter; call unmerge_adapter()"
        )
    adapters = applied_adapters(layer)
    if adapters and any(each.is_meta for each in layer.parameters()):
        raise WeightError(f"{prefix[:-1]} is on the meta device, so it has no values to copy")
    return adapters


def _with_trained_tokens(
    load: Callable[[], Tensor], layer: Any, adapters: list[str], read: Reader
) -> Tensor:
    weight = load()
    for name in adapters:
        ids = torch.tensor(layer.token_indices[name], device=weight.device)
        weight = weight.index_copy(0, ids, read(layer.trainable_tokens_delta[name]).to(weight))
    return weight


def _with_lora(load: Callable[[], Tensor], layer: Any, adapters: list[str], read: Reader) -> Tensor:
    merged = load().float()
    with torch.autocast(merged.device.type, enabled=False):
        for name in adapters:
            merged = merged + _delta(layer, name, read, merged.shape) * layer.scaling[name]
    return merged


def _delta(layer: Any, name: str, read: Reader, shape: torch.Size) -> Tensor:
    """`B @ A` in float32, in the shape of the weight."""
    if name in layer.lora_embedding_A:
        lora_b, lora_a = layer.lora_embedding_B[name], layer.lora_embedding_A[name]
        return (read(lora_b).float() @ read(lora_a).float()).T
    lora_a = read(layer.lora_A[name].weight).float()
    lora_b = read(layer.lora_B[name].weight).float()
    if len(shape) == 2:
        return lora_b @ lora_a
    # For experts, A is [experts * rank, inputs] and B is [outputs, rank * experts].
    all_b = lora_b.unflatten(1, (-1, shape[0])).permute(2, 0, 1).contiguous()
    delta: Tensor = all_b @ lora_a.unflatten(0, (shape[0], -1))
    return delta if getattr(layer, "_did_swap_in_out_features", False) else delta.mT
