"""Joins an adapter's factors for one fused weight, in the same way for engine and trainer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.weights.lora import Lora
from rollout.weights.spec import WeightSpec

RANK_STEP = 16  # The K of one tensor-core instruction, so that more padding changes no bit.


def padded_rank(rank: int) -> int:
    return -(-rank // RANK_STEP) * RANK_STEP


def joined_factors(
    spec: WeightSpec, lora: Lora, dtype: torch.dtype
) -> tuple[Tensor, Tensor] | None:
    """One (lora_a, lora_b) for the weight's adapted parts, if any, with the scales in lora_b.

    A factor is rounded before it is scaled, so it is the same if mixed precision got there first.
    """
    all_a, all_b = [], []
    for name, part in spec.parts.items():
        for lora_a, lora_b, scale in lora.get(name, ()):
            all_a.append(lora_a.to(dtype))
            all_b.append(lora_b.new_zeros(spec.shape[0], len(lora_a), dtype=dtype))
            part.write(all_b[-1], (lora_b.to(dtype).float() * scale).to(dtype))
    if not (rank := sum(map(len, all_a))):
        return None
    padding = padded_rank(rank) - rank
    return F.pad(torch.cat(all_a), (0, 0, 0, padding)), F.pad(torch.cat(all_b, 1), (0, padding))
