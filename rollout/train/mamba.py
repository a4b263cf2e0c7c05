"""Mamba2 for the backward pass: the chunked form, which its authors call state space duality."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.engine.models.layers import Mamba2
from rollout.train.recurrence import TreeRecurrence, decays_between


def mamba_formula(
    tree: TreeRecurrence, layer: Mamba2, projected: Tensor, *weights: Tensor
) -> Tensor:
    heads, (conv, conv_bias, a_log, dt_bias, skip, gain) = layer.heads, weights
    gates, inputs, steps = projected.split([heads.columns[0], heads.channels, heads.value], 1)
    values, keys, queries = F.silu(tree.convolved(inputs, conv) + conv_bias).split(
        heads.columns[1:4], 1
    )
    values, steps = values.unflatten(1, (heads.value, -1)), F.softplus(steps.float() + dt_bias)
    # Each is [chunks, groups, heads of a group or 1, chunk's tokens, dim].
    queries, keys = (tree.chunked(each, heads.key)[:, :, None] for each in (queries, keys))
    deltas, log_decays = (
        tree.chunked(each, heads.value).unflatten(1, (heads.key, -1))
        for each in ((values * steps[..., None]).flatten(1), -a_log.float().exp() * steps)
    )
    reached, counts = log_decays.cumsum(3), [len(each) for each in tree.chunk_parents]
    last = reached[..., -1:, :]
    added = (keys.mT @ (deltas * (last - reached).exp())).split(counts)
    starts = [torch.zeros_like(added[0])]
    levels = zip(last.exp().split(counts), added, tree.chunk_parents[1:], strict=False)
    for kept, addition, following in levels:
        starts.append(torch.addcmul(addition, kept, starts[-1]).index_select(0, following))
    within = (queries @ keys.mT * decays_between(reached)) @ deltas
    chunks = queries @ torch.cat(starts) * reached.exp() + within
    out = tree.unchunked(chunks.flatten(1, 2)) + values * skip[:, None]
    by_group = (out.flatten(1) * F.silu(gates.float())).unflatten(1, (heads.key, -1))
    normed = F.rms_norm(by_group, by_group.shape[2:], eps=layer.eps).flatten(1)
    return (normed * gain).to(projected.dtype)
