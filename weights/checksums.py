"""Digests that show whether two processes hold the same weights."""

import hashlib

import torch
from torch import Tensor

from rollout.weights.names import part_names
from rollout.weights.sources import Source, read_source


def checksums(source: Source, dtype: torch.dtype) -> dict[str, str]:
    """What `Engine.checksums()` returns once an engine of this dtype has taken these weights."""
    digests: dict[str, str] = {}
    for entry in read_source(source):
        names = part_names(entry.name, entry.shape) or [entry.name]
        parts = entry.load().to(dtype).reshape(len(names), -1)
        digests.update(zip(names, map(_digest, parts), strict=True))
    return digests


def _digest(tensor: Tensor) -> str:
    """SHA-256 of the elements' bytes in row-major order."""
    return hashlib.sha256(tensor.contiguous().view(torch.uint8).cpu().numpy().data).hexdigest()
