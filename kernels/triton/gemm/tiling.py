"""Chooses the GEMM's tiles. The choice affects speed only: every tiling gives the same bits.

With few rows, a GEMM takes as long as its busiest SM (a processor, here) needs to read its
operands. So the rule takes the smallest tile that still fits all the tiles in one wave.
"""

from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

_HOPPER_SHARED_BYTES = 232_448


@dataclass(frozen=True)
class Card:
    processors: int
    shared_bytes: int

    @classmethod
    def current(cls) -> "Card":
        properties: Any = torch.cuda.get_device_properties()
        return cls(properties.multi_processor_count, properties.shared_memory_per_block_optin)

    @property
    def is_small(self) -> bool:
        """Whether it has less shared memory than the H100 that the tiles were chosen on."""
        return self.shared_bytes < _HOPPER_SHARED_BYTES


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    persistent: bool = False  # One program per processor, which stores a tile as it loads the next.
    per_processor: int = 1  # How many programs fit in one's shared memory.

    def tiles(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)

    def waves(self, rows: int, columns: int, card: Card) -> int:
        return -(-self.tiles(rows, columns) // (card.processors * self.per_processor))


# For at most so many rows: tilings from the smallest up, and one for what none covers in one wave.
_Ladder = tuple[float, tuple[Tiling, ...], Tiling]


_FLOAT32 = Tiling(32, 64, 32, 4, 2)
_ROW, _SHORT = Tiling(16, 64, 256, 4, 5), Tiling(32, 64, 256, 4, 4)
_NARROW = Tiling(64, 32, 256, 4, 4)
_SMALL, _MEDIUM = Tiling(64, 64, 128, 4, 6), Tiling(64, 128, 128, 4, 4)
_DEEP, _LARGE = Tiling(128, 128, 128, 8, 3), Tiling(128, 192, 64, 8, 5)
_SQUARE = Tiling(128, 128, 64, 4, 5, persistent=True)
_WIDE = Tiling(128, 256, 64, 8, 4, persistent=True)

_LADDERS: tuple[_Ladder, ...] = (
    (16, (_ROW, Tiling(16, 64, 128, 4, 5, per_processor=2)), _ROW),
    (32, (_SHORT, Tiling(32, 64, 128, 4, 4, per_processor=2)), _SHORT),
    (
        64,
        (Tiling(64, 16, 256, 4, 5), _NARROW, _SMALL, Tiling(64, 64, 128, 4, 3, per_processor=2)),
        _SMALL,
    ),
    (128, (_NARROW, _SMALL, _MEDIUM, _DEEP, _LARGE), _DEEP),
)
_TALL = (_SMALL, _MEDIUM, Tiling(128, 128, 64, 4, 6), _LARGE, _WIDE)

# MoE, for at most so many tokens per expert on average. An expert with more takes several tiles.
_GROUPED = (
    (12, Tiling(16, 64, 128, 4, 3)),
    (24, Tiling(32, 64, 128, 4, 3)),
    (96, Tiling(64, 64, 64, 4, 4)),
)

# With FP8 weights a tile's sums take twice the registers.
_FP8_SMALL, _FP8_MEDIUM = Tiling(64, 64, 256, 4, 6), Tiling(64, 128, 256, 4, 4)
_FP8_LADDERS: tuple[_Ladder, ...] = (
    (16, (Tiling(16, 64, 256, 4, 6),), Tiling(16, 64, 256, 4, 3)),
    (32, (Tiling(32, 64, 256, 4, 6),), Tiling(32, 64, 256, 4, 3)),
    (128, (_FP8_SMALL,), _FP8_MEDIUM),
)
_FP8_LARGE = Tiling(128, 128, 256, 8, 3)
_FP8_SQUARE = Tiling(128, 128, 128, 4, 6, persistent=True)
_FP8_WIDE = Tiling(128, 256, 128, 4, 4, persistent=True)
_FP8_GROUPED = (12, Tiling(16, 64, 128, 4, 4)), (24, Tiling(32, 64, 128, 4, 4))


def choose_fp8_tiling(rows: int, columns: int, card: Card, *, can_specialise: bool) -> Tiling:
    """A persistent tiling is for the kernel with specialised warps."""
    large = _quicker(_FP8_SQUARE, _FP8_WIDE, rows, columns, card) if can_specialise else _FP8_LARGE
    tall = inf, (_FP8_SMALL, _FP8_MEDIUM), large
    tiling = _from_ladder((*_FP8_LADDERS, tall), rows, columns, card)
    return _fp8_fitted(tiling._replace(depth=128) if card.is_small else tiling, card)


def choose_grouped_fp8_tiling(tokens: float, card: Card) -> Tiling:
    return _fp8_fitted(next((each for most, each in _FP8_GROUPED if tokens <= most), _MEDIUM), card)


def _fp8_fitted(tiling: Tiling, card: Card) -> Tiling:
    stage_bytes = (tiling.rows + tiling.columns) * (tiling.depth + 4)
    return tiling._replace(stages=min(tiling.stages, card.shared_bytes // stage_bytes))


def choose_grouped_tiling(tokens: float, is_gated: bool, item_bytes: int, card: Card) -> Tiling:
    """`tokens` is per expert. A gated tile has `columns` gate and as many up columns."""
    tallest = Tiling(128, 128 if is_gated else 256, 64, 8, 4)
    tiling = next((each for most, each in _GROUPED if tokens <= most), tallest)
    tiling = _FLOAT32 if item_bytes == 4 else tiling
    stage_bytes = (tiling.rows + tiling.columns * (1 + is_gated)) * tiling.depth * item_bytes
    return tiling._replace(stages=min(tiling.stages, card.shared_bytes // stage_bytes))


def choose_adapter_tilings(
    rows: int, rank: int, columns: int, item_bytes: int
) -> tuple[Tiling, Tiling]:
    """For LoRA's shrink (to the rank), and for its expand (to `columns`)."""
    ranks = min(1 << (rank - 1).bit_length(), 64)
    shrink = Tiling(16, 16, 512 // item_bytes, 4, 2)  # It fits on a processor beside a matmul tile.
    if rows > 512:
        shrink = Tiling(64, ranks, 128 // item_bytes, 4, 5)
    is_small = rows * columns <= 1 << 19 or item_bytes == 4
    return shrink, Tiling(16 if is_small else 64, 128, ranks, 4, 1)


def choose_tiling(rows: int, columns: int, item_bytes: int, out: Tensor, card: Card) -> Tiling:
    tiling = _FLOAT32 if item_bytes == 4 else _preferred(rows, columns, card)
    if card.is_small:
        return _shrunk(tiling, item_bytes, card)
    if tiling.persistent and out.shape[1] * out.itemsize % 16:  # TMA needs 16-byte rows.
        return tiling._replace(persistent=False)
    if tiling == _WIDE and out.itemsize == 4:  # The output tile takes one stage's shared memory.
        return tiling._replace(stages=3)
    return tiling


def _preferred(rows: int, columns: int, card: Card) -> Tiling:
    tall = inf, _TALL, _quicker(_SQUARE, _WIDE, rows, columns, card)
    return _from_ladder((*_LADDERS, tall), rows, columns, card)


def _quicker(square: Tiling, wide: Tiling, rows: int, columns: int, card: Card) -> Tiling:
    """A wide tile is two square ones, and a little quicker than both."""
    is_wide = 1.9 * wide.waves(rows, columns, card) < square.waves(rows, columns, card)
    return wide if is_wide else square


def _from_ladder(ladders: tuple[_Ladder, ...], rows: int, columns: int, card: Card) -> Tiling:
    ladder, other = next((ladder, other) for most, ladder, other in ladders if rows <= most)
    return next((each for each in ladder if each.waves(rows, columns, card) == 1), other)


def _shrunk(tiling: Tiling, item_bytes: int, card: Card) -> Tiling:
    """Narrower and shallower tiles, and as many in flight as fit."""
    columns, depth = min(tiling.columns, 128), min(tiling.depth, 64)
    stages = card.shared_bytes // ((tiling.rows + columns) * depth * item_bytes)
    return Tiling(tiling.rows, columns, depth, tiling.warps, min(tiling.stages, stages))
