"""FP8 weights and the activations that meet them: the layouts, and the rounding in plain torch.

A value is an e4m3 code times a float32 scale. Weights have a scale for each block of 128 x 128, and
activations for each 128 columns of one token, so no token's rounding depends on another's.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
E4M3 = torch.float8_e4m3fn
LARGEST_CODE = 448.0
LEAST_MAX = 2.0**-40
"""A block's largest value counts as at least this, so that a product of two scales is never 0."""


class Fp8Rows(NamedTuple):
    codes: Tensor  # [tokens, width]
    scales: Tensor  # [tokens, blocks]


@dataclass(frozen=True)
class Fp8Weight:
    """Fusing and sharding move rows out of their blocks, so each row has a copy of its scales."""

    codes: Tensor  # [outputs, inputs], or with experts first.
    scales: Tensor  # [outputs, blocks], likewise.
    # In each aligned run of so many rows, the even ones have equal scales, and so have the odd.
    band: int = 2

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __getitem__(self, expert: int) -> "Fp8Weight":
        return Fp8Weight(self.codes[expert], self.scales[expert], self.band)


Matrix = Tensor | Fp8Weight


def blocks_in(width: int) -> int:
    return -(-width // BLOCK)


def quantise_rows(x: Tensor) -> Fp8Rows:
    blocks = _in_blocks(x, 1)
    return _rounded(x, blocks, blocks.abs().amax(3, keepdim=True))


def quantise_weight(rows: Tensor) -> Fp8Rows:
    """The rows start a block. Its largest value is taken in bfloat16, so that the values which the
    result stands for, in any dtype, quantise to the same result again."""
    blocks = _in_blocks(rows, BLOCK)
    largest = torch.maximum(blocks.amax((1, 3), keepdim=True), -blocks.amin((1, 3), keepdim=True))
    return _rounded(rows, blocks, largest.bfloat16())


def dequantise(codes: Tensor, scales: Tensor) -> Tensor:
    """To float32. `scales` are by row."""
    values = _padded(codes.float(), 1).reshape(*scales.shape, BLOCK).mul_(scales[..., None])
    return values.flatten(-2)[..., : codes.shape[-1]].contiguous()


def _padded(x: Tensor, height: int) -> Tensor:
    padding = 0, -x.shape[-1] % BLOCK, 0, -x.shape[-2] % height
    return F.pad(x, padding) if any(padding) else x


def _in_blocks(x: Tensor, height: int) -> Tensor:
    return _padded(x, height).reshape(-1, height, blocks_in(x.shape[1]), BLOCK)


def _rounded(x: Tensor, blocks: Tensor, largest: Tensor) -> Fp8Rows:
    """It multiplies where it could divide: torch divides by a constant differently on a GPU."""
    scales = largest.float().clamp_min(LEAST_MAX) * (1 / LARGEST_CODE)
    codes = (blocks * scales.reciprocal()).to(E4M3).flatten(2).flatten(0, 1)
    by_row = scales.expand(-1, blocks.shape[1], -1, 1).flatten(2).flatten(0, 1)
    return Fp8Rows(codes[: len(x), : x.shape[1]], by_row[: len(x)])
