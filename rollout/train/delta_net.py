"""The gated delta net over a prefix tree: the engine's recurrence forward, and for the backward
pass the chunked form of Yang et al. (2024), "Gated Delta Networks", which is made of matmuls."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.execution.state_pool import StatePool
from rollout.engine.models.layers import GatedDeltaNet
from rollout.kernels.backend import Backend
from rollout.kernels.cuda.copies import upload
from rollout.kernels.layout import unroll
from rollout.kernels.recurrent import FOLD, L2_EPS, DeltaWeights, Runs, run_table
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
        self._chunk_parents = upload(within_level[earlier[order]], device).split(self._chunk_counts)

    def kernel(self, layer: GatedDeltaNet, projected: Tensor, *weights: Tensor) -> Tensor:
        def recur(level: _Level, rows: Tensor, pool: StatePool | None) -> Tensor:
            bases, state = (pool.bases, pool.layers[0]) if pool else (None, None)
            is_live = torch.ones_like(level.positions)
            run = self._backend.plan_recurrence(level.runs, level.positions, is_live, bases)
            return run(rows, layer.heads, DeltaWeights(*weights), layer.norm.eps, state)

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

    def formula(self, layer: GatedDeltaNet, projected: Tensor, *weights: Tensor) -> Tensor:
        heads, (conv, a_log, dt_bias, gain) = layer.heads, weights
        inputs, gates, betas, rates = projected.split([heads.channels, *heads.columns[3:]], 1)
        queries, keys, values = self._convolved(inputs, conv).split(heads.columns[:3], 1)
        queries, keys = (
            _unit(self._chunked(each, heads.key)).repeat_interleave(heads.group, 1)
            for each in (queries, keys)
        )
        log_decays = -a_log.float().exp() * F.softplus(rates.float() + dt_bias)
        by_value_head = values, log_decays, betas.float().sigmoid()
        chunks = _delta_rule(
            queries * heads.key_dim**-0.5, keys,
            *(self._chunked(each, heads.value) for each in by_value_head),
            parents=self._chunk_parents,
        )  # fmt: skip
        out = chunks.transpose(1, 2).flatten(0, 1).index_select(0, self._places)
        normed = F.rms_norm(out, gain.shape, gain.float(), layer.norm.eps).flatten(1)
        return (normed * F.silu(gates.float())).to(projected.dtype)

    def _convolved(self, inputs: Tensor, conv: Tensor) -> Tensor:
        total, earlier = inputs * conv[:, -1].float(), inputs
        for back in range(1, conv.shape[1]):
            at_forks = earlier[self._before].masked_fill(self._before[:, None] < 0, 0)
            earlier = earlier.roll(1, 0).index_copy_(0, self._firsts, at_forks)
            total = torch.addcmul(total, earlier, conv[:, -1 - back].float())
        return F.silu(total)

    def _chunked(self, x: Tensor, heads: int) -> Tensor:
        """[chunks, heads, chunk's tokens, dim]. The padding is zero, so it changes no state."""
        padded = x.new_zeros(sum(self._chunk_counts) * _CHUNK, x.shape[1])
        by_head = padded.index_copy(0, self._places, x).view(-1, _CHUNK, heads, x.shape[1] // heads)
        return by_head.transpose(1, 2)


def _by_depth(parents: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The nodes at each depth of a forest. A parent comes before its child, or is -1."""
    depths: list[int] = []
    for parent in parents.tolist():
        depths.append(0 if parent < 0 else depths[parent] + 1)
    return np.split(np.argsort(depths, kind="stable"), np.cumsum(np.bincount(depths))[:-1])


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()


def _delta_rule(
    queries: Tensor, keys: Tensor, *by_value_head: Tensor, parents: Sequence[Tensor]
) -> Tensor:
    """Within a chunk that starts from the matrix S, the deltas are `fresh - recalled @ S`. So the
    chunk takes S to `transition @ S + added`, and only that is computed chunk after chunk.

    The chunks are in order of depth. For each depth, `parents` has their places in the one before.
    """
    (values, log_decays, betas), counts = by_value_head, [len(each) for each in parents]
    reached = log_decays.cumsum(2)
    is_later = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=keys.device).triu(1)
    between = (reached - reached.mT).masked_fill(is_later, -torch.inf).exp()
    solved: Tensor = torch.linalg.solve_triangular(
        betas * (keys @ keys.mT) * between,
        betas * torch.cat((values, keys * reached.exp()), -1),
        upper=False,
        unitriangular=True,
    )
    fresh, recalled = solved.split((values.shape[-1], keys.shape[-1]), -1)
    at_end = (keys * (reached[:, :, -1:] - reached).exp()).mT
    kept = reached[:, :, -1:].exp() * torch.eye(keys.shape[-1], device=keys.device)
    transitions, added = (each.split(counts) for each in (kept - at_end @ recalled, at_end @ fresh))

    starts = [torch.zeros_like(added[0])]
    for transition, addition, following in zip(transitions, added, parents[1:], strict=False):
        operands = (each.flatten(0, 1) for each in (addition, transition, starts[-1]))
        starts.append(torch.baddbmm(*operands).view_as(addition).index_select(0, following))
    start = torch.cat(starts)
    within = (queries @ keys.mT * between) @ (fresh - recalled @ start)
    out: Tensor = (queries * reached.exp()) @ start + within
    return out
