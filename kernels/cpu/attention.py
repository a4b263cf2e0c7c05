"""Paged causal attention from products of one fixed shape.

Queries are cut into blocks at absolute positions, so a token always has the same place in its
block. Each (block, tile of keys) pair is one small matrix product, and a block's tiles are added
from left to right. Decode and prefill are the same code.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.layout import PAGE, Attend, Blocks, Heads, LayerCache, Spans, unroll

_PAIRS_AT_ONCE = 512  # Bounds the gathered keys and values.


def workspace_words(heads: Heads, max_rows: int, max_length: int) -> int:
    """How many int32 words `plan_attention` needs for steps within these limits."""
    return 0


def plan_attention(spans: Spans, heads: Heads, workspace: Tensor, max_length: int) -> Attend:
    """Prepares one step. The result is valid until the workspace is given to the next step."""
    return _Attention(spans, heads)


@dataclass(frozen=True)
class _Batch:
    """Some blocks and all their pairs. Pairs go round by round: each block's first tile, then the
    second tile of the blocks that have one, and so on. Blocks with more tiles come first."""

    tokens: Tensor  # [blocks, size], the packed index of each query
    live: Tensor  # [blocks, size], False where a block is padded
    block: Tensor  # [pairs]
    slots: Tensor  # [pairs * kv heads * PAGE], rows of the flattened cache
    hidden: Tensor  # [pairs, 1, size, 1, PAGE], True where a query may not see a key
    rounds: list[int]  # Pairs in each round.


@dataclass(frozen=True)
class _Attention:
    spans: Spans
    heads: Heads
    _batches: dict[int | None, list[_Batch]] = field(default_factory=dict)

    def __call__(self, queries: Tensor, cache: LayerCache, window: int | None, out: Tensor) -> None:
        if window not in self._batches:
            self._batches[window] = list(self._plan(window))
        for batch in self._batches[window]:
            result = _attend(queries, cache, batch, self.heads)
            out[batch.tokens[batch.live]] = result[batch.live].to(out.dtype)

    @property
    def _block_size(self) -> int:
        """A power of two, so that no block crosses a page. About eight query rows per product."""
        return max(1, 8 >> (self.heads.group.bit_length() - 1))

    def _plan(self, window: int | None) -> Iterator[_Batch]:
        blocks = self.spans.blocks(self._block_size)
        oldest = np.maximum(blocks.start - window + 1, 0) if window else 0 * blocks.start
        tiles = blocks.start // PAGE + 1 - oldest // PAGE
        order = np.argsort(-tiles, kind="stable")
        cuts = np.flatnonzero(np.diff(np.cumsum(tiles[order]) // _PAIRS_AT_ONCE)) + 1
        for some in np.split(order, cuts):
            yield self._batch(Blocks(*(column[some] for column in blocks)), tiles[some], window)

    def _batch(self, blocks: Blocks, tiles: NDArray[np.int64], window: int | None) -> _Batch:
        size, kv_heads = self._block_size, self.heads.kv
        start, end = blocks.start[:, None], blocks.end[:, None]
        places = start // size * size + np.arange(size)
        positions = places.clip(start, end - 1)

        rounds = (tiles > np.arange(tiles[0])[:, None]).sum(1)
        nth, block = unroll(rounds)
        tile = (blocks.start // PAGE + 1 - tiles)[block] + nth
        keys = tile[:, None] * PAGE + np.arange(PAGE)
        distance = positions[block, :, None] - keys[:, None, :]
        hidden = (distance < 0) | (distance >= window) if window else distance < 0

        # An unwritten slot may hold NaN, and 0 * NaN is NaN. Read the last written one instead.
        place = np.minimum(keys, end[block] - 1) % PAGE
        page = self.spans.pages[blocks.row[block], tile].astype(np.int64)
        slots = (page[:, None] * kv_heads + np.arange(kv_heads))[..., None] * PAGE + place[:, None]
        return _Batch(
            tokens=torch.from_numpy(blocks.token[:, None] + positions - start),
            live=torch.from_numpy(positions == places),
            block=torch.from_numpy(block),
            slots=torch.from_numpy(slots.ravel()),
            hidden=torch.from_numpy(hidden[:, None, :, None, :]),
            rounds=rounds.tolist(),
        )


def _attend(queries: Tensor, cache: LayerCache, batch: _Batch, heads: Heads) -> Tensor:
    """Returns [blocks, size, query heads, dim] in float32."""
    blocks, size = batch.tokens.shape
    shape = (-1, heads.kv, size, heads.group)
    rows = size * heads.group

    def gather(pool: Tensor) -> Tensor:
        picked = pool.view(-1, heads.dim).index_select(0, batch.slots)
        return picked.view(-1, PAGE, heads.dim).float()

    scaled = queries[batch.tokens].float() * heads.dim**-0.5
    scaled = scaled.view(blocks, size, heads.kv, heads.group, heads.dim).transpose(1, 2)
    paired = scaled.contiguous().index_select(0, batch.block).view(-1, rows, heads.dim)
    scores = _products(paired, gather(cache.keys).mT).view(*shape, PAGE)
    scores.masked_fill_(batch.hidden, -torch.inf)

    top, *later = scores.amax(-1).split(batch.rounds)
    for tile_top in later:
        top[: len(tile_top)].clamp_min_(tile_top)
    weights = scores.sub_(top[batch.block, ..., None]).exp_()

    mixed = _products(weights.view(-1, rows, PAGE), gather(cache.values)).view(*shape, heads.dim)
    total = _add_rounds(weights.sum(-1, keepdim=True), batch.rounds)
    return (_add_rounds(mixed, batch.rounds) / total).transpose(1, 2).flatten(2, 3)


def _products(left: Tensor, right: Tensor) -> Tensor:
    """`bmm`, except that a batch of one does not take the library's unbatched path."""
    if len(left) > 1:
        return torch.bmm(left, right)
    return torch.bmm(left.expand(2, -1, -1), right.expand(2, -1, -1))[:1]


def _add_rounds(pairs: Tensor, rounds: list[int]) -> Tensor:
    total: Tensor
    total, *later = pairs.split(rounds)
    for part in later:
        total[: len(part)] += part
    return total
