"""Recurrent layers over a prefix tree: the engine's recurrence forward, and for the backward pass
each kind of layer as a formula."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.execution.state_pool import StatePool
from rollout.engine.models.layers import GatedDeltaNet, Mamba2, RecurrentLayer
from rollout.kernels.backend import Backend
from rollout.kernels.chunked import ChunkedTree
from rollout.kernels.cuda.copies import upload
from rollout.kernels.layout import unroll
from rollout.kernels.recurrent import FOLD, L2_EPS, Runs, run_table
from rollout.kernels.tree import PrefixTree, by_depth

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

    Each of the tree's segments goes on from a copy of its parent's last state.
    """

    def __init__(self, tree: PrefixTree, backend: Backend, device: torch.device) -> None:
        self._tree, self._backend, self._device = tree, backend, device
        _, lengths, parents = tree.segments
        segment, _ = unroll(lengths)

        def level(some: NDArray[np.int64]) -> _Level:
            rows, zeros = np.flatnonzero(np.isin(segment, some)), np.zeros_like(some)
            table = upload(run_table(lengths[some], some + 1, zeros, zeros), device)
            return _Level(
                upload(rows, device), upload(tree.positions[rows].astype(np.int32), device),
                Runs.of(table, len(some), 0), *upload(np.stack((some, parents[some])) + 1, device),
            )  # fmt: skip

        self._levels = [level(each) for each in by_depth(parents)]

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
            [layer.heads], len(self._tree.segments.firsts), _RING, projected.dtype,
        )  # fmt: skip
        out = projected.new_empty(len(projected), layer.heads.value * layer.heads.value_dim)
        words = pool.slots.view(torch.int64)  # These are copied faster than bytes.
        for level in self._levels:
            words[level.slots] = words[level.parent_slots]
            out[level.rows] = recur(level, projected[level.rows], pool)
        return out

    def formula(self, layer: RecurrentLayer, projected: Tensor, *weights: Tensor) -> Tensor:
        if isinstance(layer, Mamba2):
            return _mamba(self._chunks, layer, projected, *weights).to(projected.dtype)
        assert isinstance(layer, GatedDeltaNet)
        return _delta_net(self._chunks, layer, projected, *weights).to(projected.dtype)

    @cached_property
    def _chunks(self) -> ChunkedTree:
        return self._backend.plan_chunks(self._tree, self._device)


def _delta_net(
    tree: ChunkedTree, layer: GatedDeltaNet, projected: Tensor, *weights: Tensor
) -> Tensor:
    heads, (conv, a_log, dt_bias, gain), dim = layer.heads, weights, layer.heads.key_dim
    inputs, gates, betas, rates = projected.split([heads.channels, *heads.columns[3:]], 1)
    queries, keys, values = F.silu(tree.convolve(inputs, conv)).split(heads.columns[:3], 1)
    # An RMSNorm gives a vector the length sqrt(dim). Keys need 1, and queries 1 / sqrt(dim).
    queries, keys = (
        F.rms_norm(each.unflatten(1, (-1, dim)), (dim,), eps=L2_EPS / dim) * scale
        for each, scale in ((queries, 1 / dim), (keys, dim**-0.5))
    )
    log_decays = -a_log.float().exp() * F.softplus(rates.float() + dt_bias)
    values = values.unflatten(1, (heads.value, -1))
    out = tree.delta_rule(queries, keys, values, log_decays, betas.float().sigmoid())
    normed = F.rms_norm(out, gain.shape, gain.to(out.dtype), layer.norm.eps).flatten(1)
    return normed * F.silu(gates.to(out.dtype))


def _mamba(tree: ChunkedTree, layer: Mamba2, projected: Tensor, *weights: Tensor) -> Tensor:
    heads, (conv, conv_bias, a_log, dt_bias, skip, gain) = layer.heads, weights
    gates, inputs, steps = projected.split([heads.columns[0], heads.channels, heads.value], 1)
    convolved = F.silu(tree.convolve(inputs, conv) + conv_bias)
    values, keys, queries = convolved.split(heads.columns[1:4], 1)
    queries, keys = (each.unflatten(1, (heads.key, -1)) for each in (queries, keys))
    values, steps = values.unflatten(1, (heads.value, -1)), F.softplus(steps.float() + dt_bias)
    out = tree.mamba(queries, keys, values * steps[..., None], -a_log.float().exp() * steps)
    gated = (out + values * skip[:, None]).flatten(1) * F.silu(gates.float())
    by_group = gated.unflatten(1, (heads.key, -1))
    return F.rms_norm(by_group, by_group.shape[2:], eps=layer.eps).flatten(1) * gain
