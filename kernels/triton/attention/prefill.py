"""Prefill attention: one program per block of queries, which merges its chunks in registers.

A block never crosses a page. So a NaN in a later token cannot reach an earlier page's tokens
through a masked product, and from there a request that shares that page.

The work list is one int32 array: the blocks, and then the rows' block tables.
"""

import math

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels import layout
from rollout.kernels.layout import Heads, LayerCache, Spans, unroll
from rollout.kernels.triton.attention.online_softmax import (
    add_partial_sums,
    first_visible_tile,
    fold_full_tiles,
    fold_masked_tile,
    fold_options,
    merge_sinks,
    merge_states,
    tma_descriptors,
)
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.launch import PAGE, await_inputs, launch
from rollout.kernels.triton.quantise import Fp8Copy, store_fp8

_BLOCK_ROWS = layout.PAGE  # Any more, and a block of one head would cross a page.


@triton.jit(do_not_specialize=["overlaps", "lse_stride"])
def _prefill(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, scales: tl.tensor,
    tma_keys: tl.tensor_descriptor, tma_values: tl.tensor_descriptor,
    work: tl.tensor, out: tl.tensor, overlaps: tl.tensor, lse: tl.tensor, lse_stride: tl.tensor,
    out_codes: tl.tensor, out_scales: tl.tensor, sinks: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    STACKED: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """If it `overlaps` the kernel before, that has waited for these inputs already."""
    if overlaps == 0:
        await_inputs()
    STACKS: tl.constexpr = KV_HEADS * GROUP // STACKED
    block = work + tl.program_id(0) // STACKS * 4
    first_token, start, end = tl.load(block).to(tl.int64), tl.load(block + 1), tl.load(block + 2)
    block_table = work + tl.load(block + 3)
    first_head = tl.program_id(0) % STACKS * STACKED
    kv_head = first_head // GROUP

    row, column = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    positions = start + row // STACKED
    mask = (positions < end)[:, None] & (column < DIM)[None, :]
    head_at = (first_token + row // STACKED) * (KV_HEADS * GROUP) + first_head + row % STACKED
    at = head_at[:, None] * DIM + column[None, :]
    block_queries = tl.load(queries + at, mask, 0.0)

    last_tile = start // PAGE
    row_max, row_sum, acc, chunk_max, chunk_sums, chunk_acc = fold_full_tiles(
        block_queries, positions, tma_keys, tma_values, scales,
        block_table, first_visible_tile(start, WINDOW), last_tile, kv_head, KV_HEADS, DIM, WINDOW,
    )  # fmt: skip
    # Only the block's own tile has slots that are unwritten, or later than a query.
    kv_tile = tl.load(block_table + last_tile) * KV_HEADS + kv_head
    chunk_max, chunk_sums, chunk_acc = fold_masked_tile(
        chunk_max, chunk_sums, chunk_acc, block_queries, positions,
        keys, values, scales, kv_tile, last_tile, end, DIM, WINDOW,
    )  # fmt: skip
    row_max, row_sum, acc = merge_states(
        row_max, row_sum, acc, chunk_max, add_partial_sums(chunk_sums), chunk_acc
    )
    if sinks is not None:
        own = sinks + first_head + row % STACKED
        row_max, row_sum, acc = merge_sinks(row_max, row_sum, acc, own)
    tl.store(out + at, acc / row_sum[:, None], mask)
    if out_codes is not None:
        result = (acc / row_sum[:, None]).to(out.dtype.element_ty)
        store_fp8(
            out_codes, out_scales, result, first_token + row // STACKED,
            (first_head + row % STACKED) * DIM, positions < end, KV_HEADS * GROUP * DIM,
        )  # fmt: skip
    if lse is not None:
        lse_at = (first_head + row % STACKED) * lse_stride + first_token + row // STACKED
        tl.store(lse + lse_at, row_max + tl.log2(row_sum), positions < end)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        await_inputs()  # The next kernel waits for this one alone, so this may not end first.


def _stacked(heads: Heads) -> int:
    """How many query heads of one KV head share a program."""
    return math.gcd(heads.group, 16)


def block_tokens(heads: Heads) -> int:
    return _BLOCK_ROWS // _stacked(heads)


def work_list(spans: Spans, first_token: int, heads: Heads) -> tuple[list[NDArray[np.int32]], int]:
    """Returns a work list for each cache group, and their number of blocks."""
    size, ends = block_tokens(heads), spans.starts + spans.counts
    last = (ends - 1) // size
    row, nth = unroll(last + 1 - spans.starts // size)
    origin = (last[row] - nth) * size  # Within a row, the longest first.
    start, end = np.maximum(origin, spans.starts[row]), np.minimum(origin + size, ends[row])
    token = first_token + (np.cumsum(spans.counts) - ends)[row] + start
    items = np.column_stack((token, start, end, 4 * len(row) + row * spans.block_tables.shape[2]))
    parts = ((items.ravel(), table.ravel()) for table in spans.block_tables)
    return [np.concatenate(each, dtype=np.int32) for each in parts], len(items)


def attend(
    queries: Tensor,
    cache: LayerCache,
    window: int | None,
    out: Tensor,
    *,
    blocks: int,
    work: Tensor,
    heads: Heads,
    card: Card,
    overlaps: bool = False,
    lse: Tensor | None = None,
    fp8: Fp8Copy = (None, None),
    sinks: Tensor | None = None,
) -> None:
    """Fills the rows of `out` that the work list names, and for a backward pass their columns of
    `lse` [heads, tokens]: the log-sum-exp of their scores, in units of log 2."""
    stacked, width = _stacked(heads), max(16, triton.next_power_of_2(heads.dim))
    tiles = tma_descriptors(cache, width)
    launch(
        _prefill, (blocks * heads.query // stacked,), queries, *cache, *tiles, work, out,
        int(overlaps), lse, None if lse is None else lse.stride(0), *fp8, sinks,
        heads.kv, heads.group, heads.dim, window, stacked, _BLOCK_ROWS, width,
        **fold_options(queries.dtype, _BLOCK_ROWS, width, card),
    )  # fmt: skip
