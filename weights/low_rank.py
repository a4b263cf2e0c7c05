"""An adapter's factors for one of the engine's fused weights. The trainer joins them likewise."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.weights.lora import Factors

RANK_STEP = 16  # The K of one tensor-core instruction, so that more padding changes no bit.


def padded_rank(rank: int) -> int:
    return -(-rank // RANK_STEP) * RANK_STEP


def rows_of(size: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    """The rows of a fused weight that a view of it holds, given as `as_strided` takes it."""
    width = size[-1]
    rows = torch.tensor([offset // width], device="cpu")
    for count, step in zip(size[:-1], stride[:-1], strict=True):
        rows = (rows[:, None] + torch.arange(count, device="cpu") * (step // width)).flatten()
    return rows


def joined_factors(
    parts: Sequence[tuple[Tensor, Factors]], height: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """One (lora_a, lora_b) from the factors of some rows each, with the scales in lora_b.

    A factor is rounded before it is scaled, so it is the same if mixed precision got there first.
    """
    all_a, all_b = [], []
    for rows, (lora_a, lora_b, scale) in parts:
        scaled = (lora_b.to(dtype).float() * scale).to(dtype)
        at = rows.to(lora_b.device, non_blocking=True)
        all_b.append(scaled.new_zeros(height, len(lora_a)).index_copy(0, at, scaled))
        all_a.append(lora_a.to(dtype))
    rank = sum(map(len, all_a))
    padding = padded_rank(rank) - rank
    return F.pad(torch.cat(all_a), (0, 0, 0, padding)), F.pad(torch.cat(all_b, 1), (0, padding))
