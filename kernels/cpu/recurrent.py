"""The gated delta net and Mamba2, token by token, for all of a step's runs at once.

Products and sums are separate operations, as torch fuses them in a vector but not in its tail.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.cpu.activation import gated, sigmoid
from rollout.kernels.cpu.norm import rms_norm
from rollout.kernels.recurrent import (
    FOLD,
    GATE_WORDS,
    L2_EPS,
    DeltaHeads,
    DeltaWeights,
    LayerState,
    MambaHeads,
    MambaWeights,
    Recur,
    RecurrentHeads,
    Runs,
)

Indices = NDArray[np.int64]


def plan_recurrence(runs: Runs, positions: Tensor, is_live: Tensor, bases: Tensor | None) -> Recur:
    table = runs.runs[(runs.runs[:, 2] > 0) & (is_live[runs.runs[:, 0]] > 0)].long().numpy()
    firsts, slots, counts, reach = table[np.argsort(-table[:, 2])].T
    starts = positions.long().numpy()[firsts]
    base, folds = np.zeros_like(starts), np.full_like(starts, -1)
    if bases is not None:
        base = np.where(starts > 0, bases.numpy()[slots], base)
        folds = np.where(starts + reach - base >= FOLD, starts + reach, -1)
        bases.numpy()[slots] = np.maximum(base, folds)
    return _Recurrence(
        runs.tokens, positions, is_live > 0, firsts, slots, counts, starts, base, folds
    )


@dataclass(frozen=True)
class _Recurrence:
    tokens: Tensor
    positions: Tensor
    is_live: Tensor
    # By live run, the longest first.
    firsts: Indices
    slots: Indices
    counts: Indices
    starts: Indices
    bases: Indices
    folds: Indices  # The position at which its matrices are written back, or -1.

    def __call__(
        self,
        projected: Tensor,
        heads: DeltaHeads,
        weights: DeltaWeights,
        eps: float,
        state: LayerState | None,
    ) -> Tensor:
        inputs, by_group = projected[:, : heads.channels], (len(projected), heads.key, heads.group)
        queries, keys, values = _silu(self._convolved(inputs, weights.conv, state)).split(
            heads.columns[:3], 1
        )
        gates, betas, rates = projected[:, heads.channels :].float().split(heads.columns[3:], 1)
        queries, keys = (_unit(each.view(*by_group[:2], 1, 1, -1)) for each in (queries, keys))
        rates = _softplus(rates + weights.dt_bias.float())
        decays = (rates * -weights.a_log.float().exp()).exp_().view(*by_group, 1)
        out, deltas = self._recur(
            self._replayed(heads, state), queries * heads.key_dim**-0.5, keys,
            values.view(*by_group, -1), decays, sigmoid(betas).view(*by_group, 1), state,
        )  # fmt: skip
        if state is not None:
            self._log(state, inputs, keys, deltas, decays)
        normed = rms_norm(out, weights.gain, eps, 0.0)
        return gated(gates, normed.flatten(1)).to(projected.dtype)

    def mamba(
        self,
        projected: Tensor,
        heads: MambaHeads,
        weights: MambaWeights,
        eps: float,
        state: LayerState | None,
    ) -> Tensor:
        by_group = len(projected), heads.key, heads.group, -1
        gates, inputs, steps = projected.split([heads.columns[0], heads.channels, heads.value], 1)
        mixed = _silu(self._convolved(inputs, weights.conv, state) + weights.conv_bias.float())
        values, keys, queries = mixed.split(heads.columns[1:4], 1)
        queries, keys = (each.view(*by_group[:2], 1, 1, -1) for each in (queries, keys))
        values, steps = values.view(by_group), _softplus(steps.float() + weights.dt_bias.float())
        decays = (steps * -weights.a_log.float().exp()).exp_().view(by_group)
        out, deltas = self._recur(
            self._replayed(heads, state), queries, keys, values, decays, steps.view(by_group),
            state, corrects=False,
        )  # fmt: skip
        if state is not None:
            self._log(state, inputs, keys, deltas, decays)
        out = out + values * weights.skip.float().view(by_group[1:])
        out = gated(gates, out.flatten(1)).view(len(out), heads.key, -1)
        return rms_norm(out, weights.gain.view(heads.key, -1), eps, 0.0).flatten(1).to(gates.dtype)

    def _convolved(self, inputs: Tensor, conv: Tensor, state: LayerState | None) -> Tensor:
        (slots, nth, _), taps = self.tokens.T, conv.float().T
        total = inputs.float() * taps[-1]
        for back in range(1, len(taps)):
            earlier = inputs.roll(back, 0).masked_fill_((nth < back)[:, None], 0)
            if state is not None:
                kept = (nth < back) & (self.positions >= back) & self.is_live
                ring = (self.positions[kept] - back) % state.inputs.shape[1]
                earlier[kept] = state.inputs[slots[kept], ring]
            total += earlier.float() * taps[-1 - back]
        return total

    def _replayed(self, heads: RecurrentHeads, state: LayerState | None) -> Tensor:
        """Each run's matrices at its start: [runs, key heads, group, value_dim, key_dim]."""
        shape = len(self.slots), heads.key, heads.group, heads.value_dim, heads.key_dim
        if state is None:
            return torch.zeros(shape, dtype=torch.float32, device="cpu")
        matrices = state.matrices[self.slots].view(shape)
        matrices[self.bases == 0] = 0
        for back in range((self.starts - self.bases).max(initial=0), 0, -1):
            self._fold(matrices, self.starts - back, state)
            on = np.flatnonzero(self.starts - back >= self.bases)
            log = state.log[self.slots[on], (self.starts[on] - back) % state.log.shape[1]]
            keys, deltas = log[..., : heads.key_dim], log[..., heads.key_dim : -GATE_WORDS]
            matrices[on] = _updated(
                matrices[on], keys[:, :, None, None], deltas.unflatten(2, (heads.group, -1)),
                log[..., -GATE_WORDS:][..., : heads.group, None],
            )  # fmt: skip
        return matrices

    def _recur(
        self, matrices: Tensor, queries: Tensor, keys: Tensor, values: Tensor, decays: Tensor,
        betas: Tensor, state: LayerState | None, *, corrects: bool = True,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """Returns each token's outputs and deltas. The delta rule `corrects` a value by what the
        matrix recalls for its key."""
        run, nth = np.nonzero(np.arange(self.counts.max(initial=0)) < self.counts[:, None])
        order, sizes = (self.firsts[run] + nth)[np.argsort(nth, kind="stable")], np.bincount(nth)
        operands = queries, keys, values, decays, betas, (keys * queries).sum(-1)
        outs, deltas = [values[:0]], [values[:0]]
        for step, (query, key, value, decay, beta, overlap) in enumerate(
            zip(*(each[order].split(sizes.tolist()) for each in operands), strict=True)
        ):
            matrices = matrices[: len(key)]
            if state is not None:
                self._fold(matrices, self.starts + step, state)
            deltas.append(beta * (value - decay * (matrices * key).sum(-1) if corrects else value))
            outs.append(decay * (matrices * query).sum(-1) + deltas[-1] * overlap)
            matrices = _updated(matrices, key, deltas[-1], decay)
        both = values.new_zeros(2, *values.shape)
        both[0, order], both[1, order] = torch.cat(outs), torch.cat(deltas)
        return both[0], both[1]

    def _fold(self, matrices: Tensor, positions: Indices, state: LayerState) -> None:
        if len(due := np.flatnonzero((positions == self.folds) & (positions >= 0))):
            state.matrices[self.slots[due]] = matrices[due].flatten(1, 2)

    def _log(
        self, state: LayerState, inputs: Tensor, keys: Tensor, deltas: Tensor, decays: Tensor
    ) -> None:
        (slots, _, later), ring = self.tokens.T, state.log.shape[1]
        last = (later < ring) & self.is_live
        at = slots[last], self.positions[last] % ring
        record = torch.cat([each[last].flatten(2) for each in (keys, deltas, decays)], 2)
        state.log[..., : record.shape[2]][at] = record
        state.inputs[at] = inputs[last]


def _silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def _softplus(x: Tensor) -> Tensor:
    return torch.where(x > 20, x, x.exp().log1p_())


def _unit(x: Tensor) -> Tensor:
    return x / ((x * x).sum(-1, keepdim=True) + L2_EPS).sqrt()


def _updated(matrices: Tensor, keys: Tensor, deltas: Tensor, decays: Tensor) -> Tensor:
    return (matrices * decays[..., None]).add_(deltas[..., None] * keys)
