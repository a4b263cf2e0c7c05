"""Attention over a prefix tree: the prefill kernel forward, and FlashAttention's backward.

The backward pass takes queries and keys in tiles of consecutive rows. A key is seen by the rows
from its own up to its end, so a tile of keys meets one range of query tiles. One kernel holds a
tile of queries and visits its keys, and the other holds a tile of keys and visits its queries. So a
shared prefix's gradient is summed in registers, and nothing is added atomically.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels import layout
from rollout.kernels.cuda.copies import upload
from rollout.kernels.layout import Heads, LayerCache, unroll
from rollout.kernels.tree import PrefixTree
from rollout.kernels.triton.attention import latent, prefill
from rollout.kernels.triton.attention.online_softmax import LOG2_E
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.launch import PAGE, await_inputs, launch


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, acc, input_precision="ieee")


@triton.jit
def _masked(
    scores: tl.tensor, query: tl.tensor, key: tl.tensor, end: tl.tensor,
    positions: tl.tensor, WINDOW: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`query` and `key` are rows, and `end` is the key's. They broadcast to the scores' shape."""
    visible = (key <= query) & (query < end)
    if WINDOW is not None:
        visible &= tl.load(positions + query) - tl.load(positions + key) < WINDOW
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _head_of_rows(
    row: tl.tensor, head: tl.tensor, rows: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Offsets into a tensor of [rows, HEADS, DIM], and which of them exist."""
    column = tl.arange(0, WIDTH)[None, :]
    at = (row.to(tl.int64) * HEADS + head)[:, None] * DIM + column
    return at, (row < rows)[:, None] & (column < DIM)


@triton.jit
def _pool_row(row: tl.tensor, kv_head: tl.tensor, KV_HEADS: tl.constexpr) -> tl.tensor:
    return (row // PAGE * KV_HEADS + kv_head) * PAGE + row % PAGE


@triton.jit(do_not_specialize=["rows"])
def _query_gradients(
    queries: tl.tensor, out: tl.tensor, of_out: tl.tensor, of_queries: tl.tensor,
    keys: tl.tensor_descriptor, values: tl.tensor_descriptor, work: tl.tensor,
    lse: tl.tensor, deltas: tl.tensor, ends: tl.tensor, positions: tl.tensor, rows: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """Also stores `deltas`, each row's sum of its output times that output's gradient."""
    await_inputs()
    TILE: tl.constexpr = keys.block_shape[0]
    WIDTH: tl.constexpr = keys.block_shape[1]
    HEADS: tl.constexpr = KV_HEADS * GROUP
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // HEADS  # The longest programs first.
    head, row = tl.program_id(0) % HEADS, tile * TILE + tl.arange(0, TILE)
    at, live = _head_of_rows(row, head, rows, HEADS, DIM, WIDTH)
    own_queries, own_of_out = tl.load(queries + at, live, 0.0), tl.load(of_out + at, live, 0.0)
    delta = tl.sum(tl.load(out + at, live, 0.0).to(tl.float32) * own_of_out.to(tl.float32), 1)
    statistics_at = head * (tl.cdiv(rows, PAGE) * PAGE) + row
    tl.store(deltas + statistics_at, delta)
    own_lse = tl.load(lse + statistics_at)

    acc = tl.zeros((TILE, WIDTH), tl.float32)
    first, stop = tl.load(work + tile), tl.load(work + tile + 1)
    coming = tl.load(work + first)  # One visit early, so that TMA can run ahead.
    for nth in range(first, stop):
        first_key, is_partial = coming // 2 * TILE, coming % 2 == 1
        coming = tl.load(work + nth + 1, nth + 1 < stop)
        pool_row = _pool_row(first_key, head // GROUP, KV_HEADS)
        some_keys = keys.load([pool_row, 0])
        scores = _dot(own_queries, some_keys.T)
        of_probs = _dot(own_of_out, values.load([pool_row, 0]).T)
        if is_partial:
            key = first_key + tl.arange(0, TILE)[None, :]
            scores = _masked(scores, row[:, None], key, tl.load(ends + key), positions, WINDOW)
        probs = tl.exp2(tl.fma(scores, DIM**-0.5 * LOG2_E, -own_lse[:, None]))
        acc = _dot(probs * (of_probs - delta[:, None]), some_keys, acc)
    tl.store(of_queries + at, acc * DIM**-0.5, live)


@triton.jit(do_not_specialize=["rows"])
def _key_value_gradients(
    keys: tl.tensor, values: tl.tensor, of_keys: tl.tensor, of_values: tl.tensor,
    queries: tl.tensor_descriptor, of_out: tl.tensor_descriptor,
    lse: tl.tensor, deltas: tl.tensor, ends: tl.tensor, positions: tl.tensor, rows: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
) -> None:  # fmt: skip
    """Either result may be None. Past `DIM`, a tile of queries has the next head's columns, which
    meet zeros here or are not stored."""
    await_inputs()
    TILE: tl.constexpr = queries.block_shape[0]
    WIDTH: tl.constexpr = queries.block_shape[1]
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    row, column = tile * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
    pool_at = _pool_row(row, kv_head, KV_HEADS).to(tl.int64)[:, None] * DIM + column
    own_keys = tl.load(keys + pool_at, column < DIM, 0.0)
    own_values = tl.load(values + pool_at, column < DIM, 0.0)
    end = tl.load(ends + row)
    least_end, padded_rows = tl.min(end), tl.cdiv(rows, PAGE) * PAGE

    key_acc, value_acc = tl.zeros((TILE, WIDTH), tl.float32), tl.zeros((TILE, WIDTH), tl.float32)
    for visit in range(tile * GROUP, tl.cdiv(tl.max(end), TILE) * GROUP):
        first_query, head = visit // GROUP * TILE, kv_head * GROUP + visit % GROUP
        query = first_query + tl.arange(0, TILE)
        some_queries = queries.load([first_query, head * DIM])
        some_of_out = of_out.load([first_query, head * DIM])
        some_lse = tl.load(lse + head * padded_rows + query)[None, :]
        scores = _dot(own_keys, some_queries.T)
        if (first_query == tile * TILE) | (first_query + TILE > least_end) | (WINDOW is not None):
            scores = _masked(scores, query[None, :], row[:, None], end[:, None], positions, WINDOW)
        probs = tl.exp2(tl.fma(scores, DIM**-0.5 * LOG2_E, -some_lse))
        if of_values is not None:
            value_acc = _dot(probs, some_of_out, value_acc)
        if of_keys is not None:
            delta = tl.load(deltas + head * padded_rows + query)[None, :]
            key_acc = _dot(probs * (_dot(own_values, some_of_out.T) - delta), some_queries, key_acc)
    at, live = _head_of_rows(row, kv_head, rows, KV_HEADS, DIM, WIDTH)
    if of_values is not None:
        tl.store(of_values + at, value_acc, live)
    if of_keys is not None:
        tl.store(of_keys + at, key_acc * DIM**-0.5, live)


def _work_list(ends: NDArray[np.int64], tile: int, *, has_window: bool) -> NDArray[np.int32]:
    """Where each tile of queries has its visits, and then those. A visit is twice a tile of keys,
    plus one if some of its keys may be hidden from some of the queries."""
    by_tile = ends.reshape(-1, tile)
    key, nth = unroll(np.maximum(-(-by_tile.max(1) // tile) - np.arange(len(by_tile)), 0))
    query = key + nth
    is_partial = (nth == 0) | ((query + 1) * tile > by_tile.min(1)[key]) | has_window
    firsts = np.cumsum([len(by_tile) + 1, *np.bincount(query, minlength=len(by_tile))])
    visits = (2 * key + is_partial)[np.argsort(query, kind="stable")]
    return np.concatenate((firsts, visits), dtype=np.int32)


class TreeAttention:
    def __init__(self, tree: PrefixTree, heads: Heads, device: torch.device, card: Card) -> None:
        self._tree, self._heads, self._device, self._card = tree, heads, device, card
        (work,), self._blocks = prefill.work_list(tree.paging.spans, 0, heads)
        self._work, self._padding = upload(work, device), -len(tree) % layout.PAGE
        self._plans: dict[tuple[int | None, int], list[Tensor]] = {}

    def __call__(
        self,
        queries: Tensor,
        cache: LayerCache,
        window: int | None,
        out: Tensor,
        sinks: Tensor | None = None,
    ) -> Tensor:
        plan: dict[str, Any] = {"blocks": self._blocks, "work": self._work, "heads": self._heads}
        if self._heads.latent:  # Its backward pass is another form's, with its own log-sum-exp.
            latent.prefill(queries, cache, None, out, card=self._card, **plan)
            return out.new_empty(0)
        lse = out.new_zeros(self._heads.query, len(out) + self._padding, dtype=torch.float32)
        prefill.attend(queries, cache, window, out, card=self._card, lse=lse, sinks=sinks, **plan)
        return lse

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
        (keys, values, scales), heads, rows = cache, self._heads, len(out)
        if scales is not None:
            keys = keys.to(out.dtype) * scales[:, :, 0, :, None]
            values = values.to(out.dtype) * scales[:, :, 1, :, None]
        width = max(16, triton.next_power_of_2(heads.dim))
        tile, options = self._tiling(width, out.itemsize)
        work, ends, positions = self._plan(window, tile)
        tiles, deltas = triton.cdiv(rows, tile), torch.empty_like(lse)
        common = lse, deltas, ends, positions, rows, heads.kv, heads.group, heads.dim, window

        def by_tma(*matrices: Tensor) -> list[TensorDescriptor]:
            return [TensorDescriptor.from_tensor(each, [tile, width]) for each in matrices]

        of_queries = torch.empty_like(queries)
        launch(
            _query_gradients, (tiles * heads.query,), queries, out, of_out, of_queries,
            *by_tma(keys.flatten(0, 2), values.flatten(0, 2)), work, *common, **options,
        )  # fmt: skip
        of_keys, of_values = (out.new_empty(rows, heads.kv, heads.dim) for _ in range(2))
        is_wide = width > 128  # Then two accumulators would not fit in the registers.
        for results in ((of_keys, None), (None, of_values)) if is_wide else [(of_keys, of_values)]:
            launch(
                _key_value_gradients, (tiles * heads.kv,), keys, values, *results,
                *by_tma(queries.flatten(1), of_out.flatten(1)), *common, **options,
            )  # fmt: skip
        if sinks is None:
            return [of_queries, of_keys, of_values]
        shares = (sinks.float()[:, None] * LOG2_E.value - lse[:, :rows]).exp2()
        return [of_queries, of_keys, of_values, -(shares * deltas[:, :rows]).sum(1)]

    def _tiling(self, width: int, item_bytes: int) -> tuple[int, dict[str, int]]:
        """Six tiles lie in shared memory. On an H100 two programs then share a processor, so that
        one's softmax overlaps the other's products."""
        if item_bytes == 4:  # No tensor cores.
            return 16, {"num_warps": 8, "num_stages": 1}
        if width > 256:
            return 32, {"num_warps": 8, "num_stages": 1}
        return 32 if self._card.is_small and width > 128 else 64, {"num_warps": 4, "num_stages": 2}

    def _plan(self, window: int | None, tile: int) -> list[Tensor]:
        if (window, tile) not in self._plans:
            by_row = self._tree.ends(window), self._tree.positions
            ends, positions = (np.pad(each, (0, self._padding)) for each in by_row)
            arrays = _work_list(ends, tile, has_window=window is not None), ends, positions
            self._plans[window, tile] = [upload(x.astype(np.int32), self._device) for x in arrays]
        return self._plans[window, tile]
