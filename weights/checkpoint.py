"""Reads a safetensors checkpoint, single or sharded."""

import json
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from rollout.errors import WeightError
from rollout.weights.entry import Entry
from rollout.weights.names import plain_name

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"


def checkpoint_entries(folder: Path) -> list[Entry]:
    """Opens every shard, so that a missing or truncated one is found before any tensor is read."""
    return [entry for shard in shards(folder) for entry in _shard_entries(shard)]


def shards(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise WeightError(f"{folder} is not a checkpoint folder")
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if not (folder / _INDEX).exists():
        raise WeightError(f"{folder} has no {_SINGLE} or {_INDEX}; save with save_pretrained()")
    try:
        names = json.loads((folder / _INDEX).read_bytes())["weight_map"].values()
        return sorted({folder / name for name in names})
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise WeightError(f"{folder / _INDEX} is not a readable shard index: {error!r}") from error


def _shard_entries(path: Path) -> list[Entry]:
    if not path.exists():
        raise WeightError(f"the shard {path} is missing")
    try:
        shard = safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise WeightError(f"the shard {path} is truncated or damaged: {error}") from error
    entries = []
    for name in shard.keys():  # noqa: SIM118 (not a dict)
        header = shard.get_slice(name)
        if not header.get_dtype().startswith(("F", "BF")):
            raise WeightError(f"{name} in {path} is {header.get_dtype()}; weights are floats")
        shape = tuple(header.get_shape())
        entries.append(Entry(plain_name(name), shape, partial(shard.get_tensor, name)))
    return entries
