"""Turns whatever the caller passes as weights into entries."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor, nn

from rollout.errors import WeightError
from rollout.weights.checkpoint import checkpoint_entries
from rollout.weights.entry import Entry, tensor_entry
from rollout.weights.files import has_adapter
from rollout.weights.fp8 import with_scales_applied
from rollout.weights.hub import base_folder
from rollout.weights.modules import policy_entries
from rollout.weights.mxfp4 import with_mxfp4_expanded
from rollout.weights.names import is_used, prediction_layers
from rollout.weights.peft_folder import load_peft_model
from rollout.weights.peft_settings import check_live_settings
from rollout.weights.store import WeightStore

Source: TypeAlias = (
    nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | str | os.PathLike[str]
)
Entries: TypeAlias = list[Entry] | Iterator[Entry]
"""A list can be checked before anything is written. An iterator can be read only once."""


def read_source(source: Source) -> Entries:
    entries: Iterable[Entry]
    if isinstance(source, nn.Module):
        check_live_settings(source, "merged")
        entries = policy_entries(source)
    elif isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser()
        if has_adapter(folder):
            return read_source(load_peft_model(folder, base_folder(folder)))
        entries = checkpoint_entries(folder)
    elif isinstance(source, Iterable) and not isinstance(source, Tensor):
        entries = map(_pair_entry, source.items() if isinstance(source, Mapping) else source)
        if not isinstance(source, Collection):
            return _decoded(filter(_is_weight, entries), is_stream=True)
    else:
        raise WeightError(
            "weights come from a module, a mapping, (name, tensor) pairs or a checkpoint folder, "
            f"not from a {type(source).__name__}"
        )
    weights = list(filter(_is_weight, entries))
    unused = prediction_layers(each.name for each in weights)
    return list(_decoded(each for each in weights if not each.name.startswith(unused)))


def join_gathers(entries: Iterator[Entry]) -> None:
    """Takes this rank's part in reading the rest of a sharded source."""
    with torch.no_grad():
        for entry in entries:
            if entry.collective:
                entry.load()


def random_entries(store: WeightStore, seed: int) -> list[Entry]:
    """Normal(0, 0.02), with norm weights of 1. Leaves the global generators alone."""
    generator = torch.Generator(store.device).manual_seed(seed % 2**64)

    def make(entry: Entry) -> Tensor:
        dtype = store.targets[entry.name].dtype
        tensor = torch.empty(entry.shape, dtype=dtype, device=store.device)
        if not dtype.is_floating_point:
            return tensor.zero_()
        is_norm = entry.name.endswith("norm.weight")
        return tensor.fill_(1) if is_norm else tensor.normal_(0, 0.02, generator=generator)

    return [replace(each, load=partial(make, each)) for each in store.entries()]


def _decoded(entries: Iterable[Entry], *, is_stream: bool = False) -> Iterator[Entry]:
    """Quantised tensors become the values that they stand for."""
    expanded = with_mxfp4_expanded(entries, is_stream=is_stream)
    return with_scales_applied(expanded, is_stream=is_stream)


def _pair_entry(pair: object) -> Entry:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise WeightError(
            f"weights are (name, tensor) pairs, not {type(pair).__name__} objects; "
            "pass the module itself, or its named_parameters()"
        )
    return tensor_entry(*pair)


def _is_weight(entry: Entry) -> bool:
    return is_used(entry.name)
