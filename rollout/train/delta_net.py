"""The gated delta net over packed sequences: the engine's recurrence forward, and for the backward
pass the chunked form of Yang et al. (2024), "Gated Delta Networks", which is made of matmuls."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.models.layers import GatedDeltaNet
from rollout.kernels.backend import Backend
from rollout.kernels.cuda.copies import upload
from rollout.kernels.layout import unroll
from rollout.kernels.recurrent import L2_EPS, DeltaWeights, Runs, run_table

_CHUNK = 64


class PackedRecurrence:
    """Planned once for some sequences that lie end to end, and used by every layer."""

    def __init__(self, lengths: NDArray[np.int64], backend: Backend, device: torch.device) -> None:
        (sequence, positions), zeros = unroll(lengths), np.zeros_like(lengths)
        self._positions = upload(positions.astype(np.int32), device)
        runs = Runs.of(upload(run_table(lengths, zeros, zeros, zeros), device), len(lengths), 0)
        is_live = torch.ones_like(self._positions)
        self._recur = backend.plan_recurrence(runs, self._positions, is_live, None)

        # All sequences' first chunks come first, then their second ones, longest sequence first.
        counts = np.bincount(unroll(-(-lengths // _CHUNK))[1])
        rank = np.argsort(np.argsort(-lengths))
        chunk = (np.cumsum(counts) - counts)[positions // _CHUNK] + rank[sequence]
        self._places = upload(chunk * _CHUNK + positions % _CHUNK, device)
        self._chunk_counts: list[int] = counts.tolist()

    def kernel(self, layer: GatedDeltaNet, projected: Tensor, *weights: Tensor) -> Tensor:
        return self._recur(projected, layer.heads, DeltaWeights(*weights), layer.norm.eps, None)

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
            counts=self._chunk_counts,
        )  # fmt: skip
        out = chunks.transpose(1, 2).flatten(0, 1).index_select(0, self._places)
        normed = F.rms_norm(out, gain.shape, gain.float(), layer.norm.eps).flatten(1)
        return (normed * F.silu(gates.float())).to(projected.dtype)

    def _convolved(self, inputs: Tensor, conv: Tensor) -> Tensor:
        total = inputs * conv[:, -1].float()
        for back in range(1, conv.shape[1]):
            earlier = inputs.roll(back, 0) * (self._positions >= back)[:, None]
            total = torch.addcmul(total, earlier, conv[:, -1 - back].float())
        return F.silu(total)

    def _chunked(self, x: Tensor, heads: int) -> Tensor:
        """[chunks, heads, chunk's tokens, dim]. The padding is zero, so it changes no state."""
        padded = x.new_zeros(sum(self._chunk_counts) * _CHUNK, x.shape[1])
        by_head = padded.index_copy(0, self._places, x).view(-1, _CHUNK, heads, x.shape[1] // heads)
        return by_head.transpose(1, 2)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()


def _delta_rule(queries: Tensor, keys: Tensor, *by_value_head: Tensor, counts: list[int]) -> Tensor:
    """Within a chunk that starts from the matrix S, the deltas are `fresh - recalled @ S`. So the
    chunk takes S to `transition @ S + added`, and only that is computed chunk after chunk."""
    values, log_decays, betas = by_value_head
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
    for transition, addition, going_on in zip(transitions, added, counts[1:], strict=False):
        operands = (each[:going_on].flatten(0, 1) for each in (addition, transition, starts[-1]))
        starts.append(torch.baddbmm(*operands).unflatten(0, (going_on, -1)))
    start = torch.cat(starts)
    within = (queries @ keys.mT * between) @ (fresh - recalled @ start)
    out: Tensor = (queries * reached.exp()) @ start + within
    return out
