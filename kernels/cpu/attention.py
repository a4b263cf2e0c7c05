"""Paged causal attention as two weighted sums over the KV pool, read in place.

`embedding_bag` adds each bag's weighted rows in order, on one thread, whatever the other bags
are. A tile's scores are one bag: its transposed keys, weighted by the query. A head's output is
another: its values, weighted by the softmax. Every token is computed by itself, so decode and
prefill are the same code.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.layout import PAGE, Attend, Heads, LayerCache, Spans, unroll

_VISITS_AT_ONCE = 4096  # Keeps the temporaries in the processor's cache.


def workspace_words(heads: Heads, max_rows: int, max_length: int, groups: int, pages: int) -> int:
    """How many int32 words `plan_attention` needs for steps within these limits."""
    return 0


def plan_attention(spans: Spans, heads: Heads, workspace: Tensor, max_length: int) -> Attend:
    """Prepares one step. The result is valid until the workspace is given to the next step."""
    return _Attention(spans, heads)


@dataclass(frozen=True)
class _Visits:
    """For some tokens: each (token, head) in order, and for each of those its tiles in order."""

    tokens: slice
    first_visit: Tensor  # [tokens * heads]
    query: Tensor  # [visits], the (token, head) that makes the visit
    tile: Tensor  # [visits, 1], counted over the pool's pages and KV heads
    oldest: Tensor  # [visits, 1], the first and the last offset in the tile that the query sees
    newest: Tensor


@dataclass(frozen=True)
class _Attention:
    spans: Spans
    heads: Heads
    variant: int = 0
    _plans: dict[tuple[int | None, int], list[_Visits]] = field(default_factory=dict)

    def __call__(
        self,
        queries: Tensor,
        cache: LayerCache,
        window: int | None,
        out: Tensor,
        group: int = 0,
        sinks: Tensor | None = None,
    ) -> None:
        if (window, group) not in self._plans:
            self._plans[window, group] = list(self._plan(window, self.spans.block_tables[group]))
        for visits in self._plans[window, group]:
            attended = _attend(queries[visits.tokens], cache, visits, self.heads, sinks)
            out.view(len(out), self.heads.query, -1)[visits.tokens] = attended

    def in_variant(self, variant: int) -> Attend:
        return self

    def at(self, positions: Tensor, is_live: Tensor) -> Attend:
        firsts = np.cumsum(self.spans.counts) - self.spans.counts
        return _Attention(replace(self.spans, starts=positions.long().numpy()[firsts]), self.heads)

    def _plan(self, window: int | None, block_table: NDArray[np.int32]) -> Iterator[_Visits]:
        heads = self.heads
        row, nth = unroll(self.spans.counts)
        newest = self.spans.starts[row] + nth
        oldest = np.maximum(newest - window + 1, 0) if window else np.zeros_like(newest)
        tiles = newest // PAGE + 1 - oldest // PAGE
        cuts = np.flatnonzero(np.diff(np.cumsum(tiles) * heads.query // _VISITS_AT_ONCE)) + 1
        for start, stop in pairwise([0, *cuts.tolist(), len(row)]):
            counts = np.repeat(tiles[start:stop], heads.query)
            query, nth_tile = unroll(counts)
            token, kv_head = start + query // heads.query, query % heads.query // heads.group
            tile = oldest[token] // PAGE + nth_tile
            yield _Visits(
                tokens=slice(start, stop),
                first_visit=torch.from_numpy(np.cumsum(counts) - counts),
                query=torch.from_numpy(query),
                tile=_column(block_table[row[token], tile] * heads.kv + kv_head),
                oldest=_column(oldest[token] - tile * PAGE),
                newest=_column(newest[token] - tile * PAGE),
            )


def _column(values: NDArray[np.int64]) -> Tensor:
    return torch.from_numpy(values.astype(np.int32)[:, None])


def _attend(
    queries: Tensor, cache: LayerCache, visits: _Visits, heads: Heads, sinks: Tensor | None
) -> Tensor:
    dim, keys, key_tile = heads.dim, cache.keys, visits.tile
    if heads.latent:  # The pool lies as values do, so the tiles in use are transposed here.
        used, key_tile = visits.tile.unique(return_inverse=True)
        keys = keys[used].mT.contiguous()
    scaled = queries.float() * (heads.scaling or dim**-0.5)
    key_rows = key_tile * dim + torch.arange(dim, dtype=torch.int32)
    scores = F.embedding_bag(
        key_rows, keys.view(-1, PAGE), mode="sum",
        per_sample_weights=scaled.view(-1, dim).index_select(0, visits.query),
    )  # fmt: skip

    # A masked slot may hold NaN, and 0 * NaN is NaN. So the nearest visible one is read instead.
    offsets = torch.arange(PAGE, dtype=torch.int32)
    seen = offsets.clamp(visits.oldest, visits.newest)
    scores.masked_fill_(seen != offsets, -torch.inf)
    sinks = None if sinks is None else sinks.float().repeat(len(queries))
    row_max = (
        scores.new_full(visits.first_visit.shape, -torch.inf) if sinks is None else sinks.clone()
    )
    row_max.scatter_reduce_(0, visits.query, scores.amax(1), "amax")
    probs = scores.sub_(row_max.index_select(0, visits.query)[:, None]).exp_()

    acc = F.embedding_bag(
        seen.add_(visits.tile * PAGE).flatten(), cache.values.view(-1, dim),
        visits.first_visit.int() * PAGE, mode="sum", per_sample_weights=probs.flatten(),
    )  # fmt: skip
    tile_sums = probs.sum(1, keepdim=True)
    row_sum = F.embedding_bag(torch.arange(len(probs)), tile_sums, visits.first_visit, mode="sum")
    if sinks is not None:
        row_sum += (sinks - row_max).exp_()[:, None]
    return acc.div_(row_sum).view(queries.shape)[..., : heads.value_dim]
