"""The gated delta net for the backward pass: the chunked form of Yang et al. (2024), "Gated Delta
Networks"."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.engine.models.layers import GatedDeltaNet
from rollout.kernels.recurrent import L2_EPS
from rollout.train.recurrence import TreeRecurrence, decays_between


def delta_net_formula(
    tree: TreeRecurrence, layer: GatedDeltaNet, projected: Tensor, *weights: Tensor
) -> Tensor:
    heads, (conv, a_log, dt_bias, gain) = layer.heads, weights
    inputs, gates, betas, rates = projected.split([heads.channels, *heads.columns[3:]], 1)
    queries, keys, values = F.silu(tree.convolved(inputs, conv)).split(heads.columns[:3], 1)
    queries, keys = (
        _unit(tree.chunked(each, heads.key)).repeat_interleave(heads.group, 1)
        for each in (queries, keys)
    )
    log_decays = -a_log.float().exp() * F.softplus(rates.float() + dt_bias)
    by_value_head = values, log_decays, betas.float().sigmoid()
    chunks = _delta_rule(
        queries * heads.key_dim**-0.5, keys,
        *(tree.chunked(each, heads.value) for each in by_value_head),
        parents=tree.chunk_parents,
    )  # fmt: skip
    out = tree.unchunked(chunks)
    normed = F.rms_norm(out, gain.shape, gain.float(), layer.norm.eps).flatten(1)
    return (normed * F.silu(gates.float())).to(projected.dtype)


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
    between = decays_between(reached)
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
