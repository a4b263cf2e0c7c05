"""The constants and tensor layouts that both back ends share.

The constants are part of the arithmetic: changing one changes the bits of every result.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

PAGE = 64
"""Slots in a KV page. Attention visits keys one page, or tile, at a time."""

CHUNK_PAGES = 8
"""Pages in a chunk, the unit that GPU attention reduces from an empty state."""

UNIT_MASS = 2.0**40
"""Probability mass is summed as int64 in units of 1 / UNIT_MASS, so the order cannot matter."""


@dataclass(frozen=True)
class Heads:
    """The shape of one attention layer."""

    query: int
    kv: int
    dim: int

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.query // self.kv


class LayerCache(NamedTuple):
    """One layer's share of the KV pool. Both tensors are [pages, kv heads, PAGE, dim]."""

    keys: Tensor
    values: Tensor


class HeadNorm(NamedTuple):
    """An RMS norm over each query and key head, applied before the rotation."""

    query: Tensor
    key: Tensor
    eps: float


@dataclass(frozen=True)
class Spans:
    """A step's tokens as runs of consecutive positions, packed end to end, one run per row.

    Row `i` holds positions `starts[i]` to `starts[i] + counts[i] - 1`, and `pages[i, t]` is the
    page with its `t`-th tile of keys. Put one-token rows first: that is faster, with equal bits.
    """

    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    pages: NDArray[np.int32]

    def blocks(self, size: int) -> "Blocks":
        """Cuts the rows at every absolute position that is a multiple of `size`."""
        ends = self.starts + self.counts
        first = self.starts // size
        row, nth = unroll((ends - 1) // size + 1 - first)
        origin = (first[row] + nth) * size
        start = np.maximum(origin, self.starts[row])
        token = (np.cumsum(self.counts) - ends)[row] + start
        return Blocks(row, token, start, np.minimum(origin + size, ends[row]))


class Blocks(NamedTuple):
    """Pieces of rows: positions `start` to `end - 1` of `row`, packed from index `token` on."""

    row: NDArray[np.int64]
    token: NDArray[np.int64]
    start: NDArray[np.int64]
    end: NDArray[np.int64]


class Attend(Protocol):
    """Causal attention for one step's tokens, planned once and called by every layer."""

    def __call__(self, queries: Tensor, cache: LayerCache, window: int | None, out: Tensor) -> None:
        """`queries` and `out` are [tokens, heads, dim]. A query sees its last `window` keys."""


def unroll(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Lists every (i, j) with j < counts[i], in order, as two arrays."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
