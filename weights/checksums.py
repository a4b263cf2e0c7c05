"""Digests that show whether two processes hold the same weights."""

import hashlib

import torch
from torch import Tensor

from rollout.weights.sources import Source, read_source


def checksums(source: Source, dtype: torch.dtype) -> dict[str, str]:
    """What `Engine.checksums()` returns once an engine of this dtype has taken these weights."""
    return {entry.name: _digest(entry.load().to(dtype)) for entry in read_source(source)}


def _digest(tensor: Tensor) -> str:
    """SHA-256 of the elements' bytes in row-major order."""
    return hashlib.sha256(tensor.contiguous().view(torch.uint8).cpu().numpy().data).hexdigest()
