"""The recurrent layers over a prefix tree, as matmuls over chunks of tokens.

This form rounds by where a chunk begins, so only the backward pass uses it. Here it is in plain
torch and float32, for any device. The delta rule's is from Yang et al. (2024), "Gated Delta
Networks", and Mamba2's is what its authors call state space duality.
"""

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.cuda.copies import upload
from rollout.kernels.layout import unroll
from rollout.kernels.tree import PrefixTree, by_depth

CHUNK = 64


class ChunkedTree:
    """Planned once for a batch, and used by every layer. Its operations are differentiable.

    Queries and keys are [rows, key heads, dim], and values [rows, value heads, dim]. Decays and
    betas are float32 [rows, value heads].
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        firsts, lengths, parents = tree.segments
        self._firsts, self._before = upload(firsts, device), upload(tree.parents[firsts], device)

        # A segment's chunks form a chain, which hangs from the last chunk of its parent.
        (segment, nth), counts = unroll(lengths), -(-lengths // CHUNK)
        lasts = np.cumsum(counts) - 1
        earlier = np.arange(counts.sum()) - 1
        earlier[lasts + 1 - counts] = np.where(parents < 0, -1, lasts[parents])
        levels = by_depth(earlier)
        order, self._counts = np.concatenate(levels), [len(each) for each in levels]
        chunk = np.argsort(order)[(lasts + 1 - counts)[segment] + nth // CHUNK]
        self._places = upload(chunk * CHUNK + nth % CHUNK, device)
        # Chunks are in order of depth. For each depth, these are their parents in the one before.
        within_level = unroll(np.array(self._counts))[1][np.argsort(order)]
        self._parents = upload(within_level[earlier[order]], device).split(self._counts)

    def convolve(self, inputs: Tensor, conv: Tensor) -> Tensor:
        """The causal convolution of [rows, channels] by [channels, taps]."""
        total, earlier = inputs * conv[:, -1].float(), inputs
        for back in range(1, conv.shape[1]):
            at_forks = earlier[self._before].masked_fill(self._before[:, None] < 0, 0)
            earlier = earlier.roll(1, 0).index_copy_(0, self._firsts, at_forks)
            total = torch.addcmul(total, earlier, conv[:, -1 - back].float())
        return total

    def delta_rule(
        self, queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor
    ) -> Tensor:
        """Within a chunk that starts from the matrix S, the deltas are `fresh - recalled @ S`. So
        the chunk takes S to `transition @ S + added`, and only that is computed chunk by chunk."""
        group = values.shape[1] // keys.shape[1]
        queries, keys = (self._chunked(x).repeat_interleave(group, 1) for x in (queries, keys))
        values, betas = self._chunked(values), self._chunked(betas[..., None])
        reached = self._chunked(log_decays[..., None]).cumsum(2)
        between = _decays_between(reached)
        solved: Tensor = torch.linalg.solve_triangular(
            betas * (keys @ keys.mT) * between,
            betas * torch.cat((values, keys * reached.exp()), -1),
            upper=False,
            unitriangular=True,
        )
        fresh, recalled = solved.split((values.shape[-1], keys.shape[-1]), -1)
        at_end = (keys * (reached[:, :, -1:] - reached).exp()).mT
        kept = reached[:, :, -1:].exp() * torch.eye(keys.shape[-1], device=keys.device)
        transitions = (kept - at_end @ recalled).split(self._counts)
        added = (at_end @ fresh).split(self._counts)

        starts = [torch.zeros_like(added[0])]
        for transition, addition, parents in zip(
            transitions, added, self._parents[1:], strict=False
        ):
            operands = (each.flatten(0, 1) for each in (addition, transition, starts[-1]))
            starts.append(torch.baddbmm(*operands).view_as(addition).index_select(0, parents))
        start = torch.cat(starts)
        within = (queries @ keys.mT * between) @ (fresh - recalled @ start)
        return self._unchunked((queries * reached.exp()) @ start + within)

    def mamba(self, queries: Tensor, keys: Tensor, deltas: Tensor, log_decays: Tensor) -> Tensor:
        # Each is [chunks, groups, heads of a group or 1, chunk's tokens, dim].
        queries, keys, deltas, log_decays = [
            self._chunked(each).unflatten(1, (keys.shape[1], -1))
            for each in (queries, keys, deltas, log_decays[..., None])
        ]
        reached = log_decays.cumsum(3)
        last = reached[..., -1:, :]
        added = (keys.mT @ (deltas * (last - reached).exp())).split(self._counts)
        starts = [torch.zeros_like(added[0])]
        levels = zip(last.exp().split(self._counts), added, self._parents[1:], strict=False)
        for kept, addition, parents in levels:
            starts.append(torch.addcmul(addition, kept, starts[-1]).index_select(0, parents))
        within = (queries @ keys.mT * _decays_between(reached)) @ deltas
        return self._unchunked((queries @ torch.cat(starts) * reached.exp() + within).flatten(1, 2))

    def _chunked(self, x: Tensor) -> Tensor:
        """[chunks, heads, chunk's tokens, dim]. The padding is zero, so it changes no state."""
        padded = x.new_zeros(sum(self._counts) * CHUNK, *x.shape[1:], dtype=torch.float32)
        padded = padded.index_copy(0, self._places, x.float())
        return padded.view(-1, CHUNK, *x.shape[1:]).transpose(1, 2)

    def _unchunked(self, chunks: Tensor) -> Tensor:
        return chunks.transpose(1, 2).flatten(0, 1).index_select(0, self._places)


def _decays_between(reached: Tensor) -> Tensor:
    """From each token of a chunk to each later one, given the sums of their logarithms so far."""
    is_later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=reached.device).triu(1)
    return (reached - reached.mT).masked_fill(is_later, -torch.inf).exp()
