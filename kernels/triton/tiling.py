"""Chooses the matmul's tiles. The choice affects speed only: every tiling gives the same bits."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

_HOPPER_SHARED_BYTES = 232_448


@dataclass(frozen=True)
class Card:
    processors: int
    shared_bytes: int

    @classmethod
    def current(cls) -> "Card":
        properties: Any = torch.cuda.get_device_properties()
        return cls(properties.multi_processor_count, properties.shared_memory_per_block_optin)


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    persistent: bool = False

    def tiles(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)


def choose_tiling(rows: int, columns: int, item_bytes: int, out_bytes: int, card: Card) -> Tiling:
    tiling = _preferred(rows, columns, item_bytes, card)
    if tiling.persistent and out_bytes == 4:
        # A persistent program holds its output tile in shared memory beside the next operands.
        tiling = tiling._replace(stages=4, persistent=False)
    return _fitted(tiling, item_bytes, card)


def _preferred(rows: int, columns: int, item_bytes: int, card: Card) -> Tiling:
    if item_bytes == 4:
        return Tiling(32, 64, 32, 4, 2)
    if rows <= 16:
        return Tiling(16, 32, 256, 4, 5)
    if rows <= 64:
        return Tiling(64, 32 if columns <= 4096 else 64, 128, 4, 6)
    # The widest tile that still gives most processors work.
    for tiling in (Tiling(128, 256, 64, 8, 3, persistent=True), Tiling(128, 128, 64, 8, 5)):
        if tiling.tiles(rows, columns) >= 0.7 * card.processors:
            return tiling
    return Tiling(128, 64, 64, 4, 6)


def _fitted(tiling: Tiling, item_bytes: int, card: Card) -> Tiling:
    """On a card with less shared memory than an H100: narrower tiles, and fewer in flight."""
    if card.shared_bytes >= _HOPPER_SHARED_BYTES:
        return tiling
    columns = min(tiling.columns, 128)
    stages = card.shared_bytes // ((tiling.rows + columns) * tiling.depth * item_bytes)
    return tiling._replace(columns=columns, stages=min(tiling.stages, stages), persistent=False)
