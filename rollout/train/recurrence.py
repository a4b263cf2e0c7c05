"""Recurrent layers over a prefix tree: the engine's recurrence forward, and for the backward pass
the tree in chunks, on which each kind of layer has a form that is made of matmuls."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.execution.state_pool import StatePool
from rollout.engine.models.layers import RecurrentLayer
from rollout.kernels.backend import Backend
from rollout.kernels.cuda.copies import upload
from rollout.kernels.layout import unroll
from rollout.kernels.recurrent import FOLD, Runs, run_table
from rollout.kernels.tree import PrefixTree

_CHUNK = 64
_RING = 2 * FOLD


class _Level(NamedTuple):
    """The segments that have the same number of others before them, on the device."""

    rows: Tensor
    positions: Tensor
    runs: Runs
    slots: Tensor
    parent_slots: Tensor


class TreeRecurrence:
    """Planned once for a batch, and used by every layer.

    The tree is cut at its forks into segments. Each goes on from a copy of its parent's last state.
    """

    def __init__(self, tree: PrefixTree, backend: Backend, device: torch.device) -> None:
        self._backend, firsts = backend, tree.segment_starts()
        lengths, before = np.diff(firsts, append=len(tree)), tree.parents[firsts]
        (segment, nth), self._segments = unroll(lengths), len(firsts)
        parents = np.where(before < 0, -1, segment[before])
        self._firsts, self._before = upload(firsts, device), upload(before, device)

        def level(some: NDArray[np.int64]) -> _Level:
            rows, zeros = np.flatnonzero(np.isin(segment, some)), np.zeros_like(some)
            table = upload(run_table(lengths[some], some + 1, zeros, zeros), device)
            return _Level(
                upload(rows, device), upload(tree.positions[rows].astype(np.int32), device),
                Runs.of(table, len(some), 0), *upload(np.stack((some, parents[some])) + 1, device),
            )  # fmt: skip

        self._levels = [level(each) for each in _by_depth(parents)]

        # A segment's chunks form a chain, which hangs from the last chunk of its parent.
        counts = -(-lengths // _CHUNK)
        lasts = np.cumsum(counts) - 1
        earlier = np.arange(counts.sum()) - 1
        earlier[lasts + 1 - counts] = np.where(parents < 0, -1, lasts[parents])
        levels = _by_depth(earlier)
        order, self._chunk_counts = np.concatenate(levels), [len(each) for each in levels]
        chunk = np.argsort(order)[(lasts + 1 - counts)[segment] + nth // _CHUNK]
        self._places = upload(chunk * _CHUNK + nth % _CHUNK, device)
        within_level = unroll(np.array(self._chunk_counts))[1][np.argsort(order)]
        self.chunk_parents = upload(within_level[earlier[order]], device).split(self._chunk_counts)

    def kernel(self, layer: RecurrentLayer, projected: Tensor, *weights: Tensor) -> Tensor:
        def recur(level: _Level, rows: Tensor, pool: StatePool | None) -> Tensor:
            bases, state = (pool.bases, pool.layers[0]) if pool else (None, None)
            is_live = torch.ones_like(level.positions)
            run = self._backend.plan_recurrence(level.runs, level.positions, is_live, bases)
            return layer.run(run, rows, weights, state)

        if len(self._levels) == 1:
            return recur(self._levels[0], projected, None)
        pool = StatePool.carve(
            lambda shape, dtype: projected.new_zeros(shape, dtype=dtype),
            [layer.heads], self._segments, _RING, projected.dtype,
        )  # fmt: skip
        out = projected.new_empty(len(projected), layer.heads.value * layer.heads.value_dim)
        words = pool.slots.view(torch.int64)  # These are copied faster than bytes.
        for level in self._levels:
            words[level.slots] = words[level.parent_slots]
            out[level.rows] = recur(level, projected[level.rows], pool)
        return out

    def convolved(self, inputs: Tensor, conv: Tensor) -> Tensor:
        total, earlier = inputs * conv[:, -1].float(), inputs
        for back in range(1, conv.shape[1]):
            at_forks = earlier[self._before].masked_fill(self._before[:, None] < 0, 0)
            earlier = earlier.roll(1, 0).index_copy_(0, self._firsts, at_forks)
            total = torch.addcmul(total, earlier, conv[:, -1 - back].float())
        return total

    def chunked(self, x: Tensor, heads: int) -> Tensor:
        """[chunks, heads, chunk's tokens, dim]. The padding is zero, so it changes no state."""
        padded = x.new_zeros(sum(self._chunk_counts) * _CHUNK, x.shape[1])
        by_head = padded.index_copy(0, self._places, x).view(-1, _CHUNK, heads, x.shape[1] // heads)
        return by_head.transpose(1, 2)

    def unchunked(self, chunks: Tensor) -> Tensor:
        """[rows, heads, dim]"""
        return chunks.transpose(1, 2).flatten(0, 1).index_select(0, self._places)


def decays_between(reached: Tensor) -> Tensor:
    """From each token of a chunk to each later one, given the sums of their logarithms so far."""
    is_later = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=reached.device).triu(1)
    return (reached - reached.mT).masked_fill(is_later, -torch.inf).exp()


def _by_depth(parents: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The nodes at each depth of a forest. A parent comes before its child, or is -1."""
    depths: list[int] = []
    for parent in parents.tolist():
        depths.append(0 if parent < 0 else depths[parent] + 1)
    return np.split(np.argsort(depths, kind="stable"), np.cumsum(np.bincount(depths))[:-1])
