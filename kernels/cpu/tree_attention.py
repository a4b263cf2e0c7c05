"""Attention over a prefix tree: paged attention forward, and torch's own backward, run by run."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.kernels.cpu.attention import plan_attention
from rollout.kernels.layout import PAGE, Heads, LayerCache
from rollout.kernels.tree import PrefixTree


class TreeAttention:
    def __init__(self, tree: PrefixTree, heads: Heads, device: torch.device) -> None:
        self._tree, self._heads = tree, heads
        self._attend = plan_attention(tree.paging.spans, heads, torch.empty(0, device=device), 0)

    def __call__(
        self,
        queries: Tensor,
        cache: LayerCache,
        window: int | None,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        self._attend(queries, cache, window, out, sinks=sinks)
        return out.new_empty(0)

    def gradients(
        self,
        queries: Tensor,
        cache: LayerCache,
        window: int | None,
        out: Tensor,
        lse: Tensor,
        of_out: Tensor,
        sinks: Tensor | None = None,
    ) -> list[Tensor]:
        pools = cache.keys.view(-1, self._heads.kv, self._heads.dim, PAGE).mT, cache.values
        operands = queries, *(pool.transpose(1, 2).flatten(0, 1)[: len(out)] for pool in pools)
        operands += () if sinks is None else (sinks,)
        totals = [each.new_zeros(each.shape, dtype=torch.float32) for each in operands]
        for path, start in zip(self._tree.run_paths, self._tree.starts.tolist(), strict=True):
            seen = torch.from_numpy(path)
            rows = (seen[start:], seen, seen, torch.arange(self._heads.query))[: len(operands)]
            own = [x[at].float().requires_grad_() for x, at in zip(operands, rows, strict=True)]
            with torch.enable_grad():
                attended = _attend(window or len(path), *own)
            found = torch.autograd.grad(attended, own, of_out[rows[0]].float())
            for total, at, gradient in zip(totals, rows, found, strict=True):
                total.index_add_(0, at, gradient)
        return totals


def _attend(
    window: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """The queries are those of the last tokens."""
    start, visible = len(keys) - len(queries), None
    if start or window < len(keys) or sinks is not None:
        visible = queries.new_ones(len(queries), len(keys), dtype=torch.bool)
        visible = visible.tril(start).triu(start + 1 - window)
        if sinks is not None:  # They are the mask of one more key and value, which are zeros.
            added = torch.where(visible, 0.0, -torch.inf).expand(len(sinks), -1, -1)
            visible = torch.cat((added, sinks[:, None, None].expand(-1, len(queries), 1)), 2)
            keys, values = (F.pad(each, (0, 0, 0, 0, 0, 1)) for each in (keys, values))
    queries, keys, values = (each.transpose(0, 1)[None] for each in (queries, keys, values))
    out = F.scaled_dot_product_attention(
        queries, keys, values, visible, is_causal=visible is None, enable_gqa=True
    )
    return out[0].transpose(0, 1)
