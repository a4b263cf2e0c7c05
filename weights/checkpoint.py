"""Reads the tensors of a checkpoint, single or sharded."""

from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from rollout.errors import WeightError
from rollout.weights import files
from rollout.weights.entry import Entry, tensor_entry
from rollout.weights.fp8 import with_scales_applied
from rollout.weights.hub import base_folder
from rollout.weights.names import is_mxfp4, is_used, plain_name


def checkpoint_entries(folder: Path) -> list[Entry]:
    """Opens every shard, so that a missing or truncated one is found before any tensor is read."""
    stored = (each for path in files.weight_files(folder) for each in stored_entries(path).values())
    return list(with_scales_applied(stored))


def shards(folder: Path) -> list[Path]:
    """Every file that the folder's weights depend on, an adapter's and its base's included."""
    if not files.has_adapter(folder):
        return files.weight_files(folder)
    adapter = folder / files.ADAPTER_CONFIG, files.adapter_tensors_file(folder)
    return [*files.weight_files(base_folder(folder)), *adapter]


def stored_entries(path: Path) -> dict[str, Entry]:
    """One file's tensors, by the names that they have in it."""
    if not path.exists():
        raise WeightError(f"the shard {path} is missing")
    if path.suffix == ".bin":
        return _pickled_entries(path)
    try:
        shard = safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise WeightError(f"the shard {path} is truncated or damaged: {error}") from error
    entries = {}
    for name in shard.keys():  # noqa: SIM118 (not a dict)
        header = shard.get_slice(name)
        kinds, wanted = (("U8",), "bytes") if is_mxfp4(name) else (("F", "BF"), "floats")
        if is_used(plain_name(name)) and not header.get_dtype().startswith(kinds):
            raise WeightError(f"{name} in {path} is {header.get_dtype()}; weights are {wanted}")
        shape, load = tuple(header.get_shape()), partial(shard.get_tensor, name)
        entries[name] = Entry(plain_name(name), shape, load, is_fp8=header.get_dtype() == "F8_E4M3")
    return entries


def _pickled_entries(path: Path) -> dict[str, Entry]:
    try:
        tensors = dict(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
    except Exception as error:
        raise WeightError(f"the shard {path} is truncated or damaged: {error}") from error
    return {name: tensor_entry(name, tensor) for name, tensor in tensors.items()}
