"""A trainer's batch as a prefix tree, with one row for each token of a shared prefix.

Rows are in depth-first order. So a row's descendants come straight after it, and the rows that a
sequence adds to the tree are consecutive: they are its run. With no sharing, it is a packed batch.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.layout import PAGE, LayerCache, Spans, unroll

Rows = NDArray[np.int64]


class Paging(NamedTuple):
    """The tree in a KV pool. Runs share whole pages, so a run that starts within a page has a copy
    of that page's earlier tokens."""

    spans: Spans
    pages: int
    slot_mapping: Rows
    copied_rows: Rows
    copied_slots: Rows


class Segments(NamedTuple):
    """The tree cut at its forks, in order of rows."""

    firsts: Rows
    lengths: NDArray[np.int64]
    parents: NDArray[np.int64]  # The segment that each goes on from, or -1.


def by_depth(parents: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The nodes at each depth of a forest. A parent comes before its child, or is -1."""
    depths: list[int] = []
    for parent in parents.tolist():
        depths.append(0 if parent < 0 else depths[parent] + 1)
    return np.split(np.argsort(depths, kind="stable"), np.cumsum(np.bincount(depths))[:-1])


class PrefixTree:
    def __init__(self, paths: Sequence[Rows]) -> None:
        """A sequence's path has the row of each of its tokens."""
        by_last_row = dict(sorted({int(path[-1]): path for path in paths}.items()))
        self.paths = paths
        self.run_paths = list(by_last_row.values())
        self.counts = np.diff(list(by_last_row), prepend=-1)  # Of each run's rows.
        self.starts = np.array([len(path) for path in self.run_paths]) - self.counts
        run, nth = unroll(self.counts)
        self.positions: Rows = self.starts[run] + nth

    @classmethod
    def packed(cls, lengths: NDArray[np.int64]) -> Self:
        """Sequences that lie end to end, and share nothing."""
        return cls(np.split(np.arange(lengths.sum()), np.cumsum(lengths)[:-1]))

    @classmethod
    def shared(cls, sequences: Sequence[NDArray[Any]]) -> Self:
        """Each is [tokens, all that tells one token from another], and none is empty.

        Once they are sorted, a sequence has the most in common with the one before it.
        """
        paths, rows = [np.empty(0, np.int64)] * len(sequences), 0
        previous, path = sequences[0][:0], paths[0]
        for index in sorted(range(len(sequences)), key=lambda at: sequences[at].tobytes()):
            tokens = sequences[index]
            differs = (tokens[: len(previous)] != previous[: len(tokens)]).any(1)
            common = int(np.append(differs, True).argmax())
            own = np.arange(rows, rows := rows + len(tokens) - common)
            paths[index] = path = np.concatenate((path[:common], own))
            previous = tokens
        return cls(paths)

    def __len__(self) -> int:
        return len(self.positions)

    def by_row(self, sequences: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """From a value for each token of each sequence."""
        values = np.empty_like(sequences[0], shape=(len(self), *sequences[0].shape[1:]))
        for path, own in zip(self.paths, sequences, strict=True):
            values[path] = own
        return values

    @cached_property
    def parents(self) -> Rows:
        """For each row, that of the token before it, or -1."""
        return self.by_row([np.append(-1, path[:-1]) for path in self.paths])

    @cached_property
    def segments(self) -> Segments:
        branches = np.flatnonzero((self.parents != np.arange(len(self)) - 1) | (self.parents < 0))
        firsts = np.union1d(branches, self.parents[branches] + 1)
        parents = np.searchsorted(firsts, self.parents[firsts], "right") - 1
        return Segments(firsts, np.diff(firsts, append=len(self)), parents)

    def ends(self, window: int | None) -> Rows:
        """For each row, one past the last row that attends to it."""
        ends = np.zeros_like(self.positions)
        for path in self.run_paths:
            furthest = path[np.minimum(np.arange(len(path)) + (window or len(path)), len(path)) - 1]
            ends[path] = np.maximum(ends[path], furthest + 1)
        return ends

    @cached_property
    def paging(self) -> Paging:
        inherited, tiles = self.starts // PAGE, -(-(self.starts + self.counts) // PAGE)
        first_pages = np.cumsum(tiles - inherited) - (tiles - inherited)
        tables = ((first_pages - inherited)[:, None] + np.arange(tiles.max())).astype(np.int32)
        for run, count in enumerate(inherited.tolist()):
            tables[run, :count] = tables[run - 1, :count]
        slots = np.repeat((first_pages - inherited) * PAGE, self.counts) + self.positions
        pairs = zip(self.run_paths, self.starts.tolist(), strict=True)
        copied = np.concatenate([path[start - start % PAGE : start] for path, start in pairs])
        owner, offset = unroll(self.starts % PAGE)
        spans, pages = Spans(self.starts, self.counts, tables[None]), int(sum(tiles - inherited))
        return Paging(spans, pages, slots, copied, first_pages[owner] * PAGE + offset)


class AttendTree(Protocol):
    """Attention of each row to its ancestors, planned once and called by every layer."""

    def __call__(
        self,
        queries: Tensor,
        cache: LayerCache,
        window: int | None,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """As `Attend`, with its bits, over a cache that is filled by the tree's `paging`.

        Returns what `gradients` needs of the softmax: its log-sum-exp, or nothing.
        """

    def gradients(
        self,
        queries: Tensor,
        cache: LayerCache,  # Each row's slot is its own number, and the other slots are zero.
        window: int | None,
        out: Tensor,
        lse: Tensor,
        of_out: Tensor,
        sinks: Tensor | None = None,
    ) -> list[Tensor]:
        """Of the queries, the keys and the values, each [rows, heads, dim], and then of any sinks.
        They pass straight through any rounding to FP8."""
