"""Digests that show whether two processes hold the same weights."""

import hashlib
import re
from typing import Literal

import torch
from torch import Tensor

from rollout import checks
from rollout.errors import WeightError
from rollout.kernels.fp8 import dequantise, quantise_weight
from rollout.weights.entry import as_rows
from rollout.weights.names import is_choice_bias, part_names
from rollout.weights.sources import Source, read_source

# The weights that layers declare in FP8: all projections but a recurrent layer's gates, and the
# one that MLA absorbs.
_PROJECTION = re.compile(r"(?<!kv_b)_proj(_qkv|_z|_qkvz|_with_mqa)?\.weight$")


def checksums(
    source: Source, dtype: torch.dtype, *, weight_dtype: Literal["auto", "fp8"] = "auto"
) -> dict[str, str]:
    """What `Engine.checksums()` returns once an engine of this dtype has taken these weights. For
    one with FP8 weights, pass `weight_dtype="fp8"`."""
    fp8 = checks.choice("weight_dtype", weight_dtype, ("auto", "fp8"), WeightError) == "fp8"
    digests: dict[str, str] = {}
    for entry in read_source(source):
        names = part_names(entry.name, entry.shape) or [entry.name]
        values = entry.load().to(torch.float32 if is_choice_bias(entry.name) else dtype)
        parts = as_rows(torch.atleast_1d(values)).chunk(len(names))
        for name, part in zip(names, parts, strict=True):
            if fp8 and _PROJECTION.search(name):
                part = dequantise(*quantise_weight(part)).to(dtype)
            digests[name] = _digest(part)
    return digests


def _digest(tensor: Tensor) -> str:
    """SHA-256 of the elements' bytes in row-major order."""
    return hashlib.sha256(
        tensor.contiguous().flatten().view(torch.uint8).cpu().numpy().data
    ).hexdigest()
