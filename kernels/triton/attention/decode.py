"""Decode attention, as in Flash-Decoding: chunks of keys in parallel, then a merge of their states.

The chunks have a fixed size, where the usual split-KV picks one by the batch and so changes bits.
A work item that several rows share reads their common prefix once, which is cascade attention.
The work list's size is read on the device, so one CUDA graph serves any lengths.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.layout import Heads, LayerCache
from rollout.kernels.triton.attention import decode_plan
from rollout.kernels.triton.attention.online_softmax import (
    add_partial_sums,
    empty_state,
    first_visible_tile,
    fold_full_tiles,
    fold_masked_tile,
    fold_options,
    merge_states,
    open_chunk,
    tma_descriptors,
)
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.launch import CHUNK_PAGES, PAGE, await_inputs, launch

_HEADER = tl.constexpr(decode_plan.HEADER_WORDS)
_ITEM = tl.constexpr(decode_plan.ITEM_WORDS)
_STATE_HEAD = tl.constexpr(4)  # A stored state is max, sum, padding to 16 bytes, and then acc.
_MERGED_AT_ONCE = tl.constexpr(8)


@triton.jit
def _item_state(
    item: tl.tensor, kv_head: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    scales: tl.tensor, work: tl.tensor, states: tl.tensor, max_chunks: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    members, block_table = tl.load(item + 1), work + tl.load(item + 2)
    first_tile, end = tl.load(item + 3), tl.load(item + 4)
    head, live = kv_head * GROUP + row % GROUP, row < members * GROUP
    # The first token is stored in the item too, so that an item of one token needs no second load.
    token = tl.load(work + tl.load(item) + row // GROUP, live & (members > 1), tl.load(item + 5))
    token = token.to(tl.int64)
    mask = live[:, None] & (column < DIM)[None, :]
    last_tile = (end - 1) // PAGE
    if WINDOW is None:
        positions = tl.zeros((ROWS,), tl.int32) + (end - 1)
    else:
        positions = tl.load(work + _HEADER + token)
        first_tile = tl.maximum(first_tile, first_visible_tile(tl.min(positions), WINDOW))
    query_at = (token * (KV_HEADS * GROUP) + head)[:, None] * DIM + column[None, :]
    item_queries = tl.load(queries + query_at, mask, 0.0)

    if WIDE:
        row_max, row_sum, acc, _, _, _ = fold_full_tiles(
            item_queries, positions, keys, values, scales, block_table, first_tile, last_tile + 1,
            kv_head, KV_HEADS, DIM, WINDOW,
        )  # fmt: skip
    else:
        row_max, sums, acc = open_chunk(ROWS, WIDTH)
        page = tl.load(block_table + tl.minimum(first_tile, last_tile))
        for tile in range(first_tile, last_tile + 1):
            kv_tile = page * KV_HEADS + kv_head
            page = tl.load(block_table + tl.minimum(tile + 1, last_tile))
            row_max, sums, acc = fold_masked_tile(
                row_max, sums, acc, item_queries, positions,
                keys, values, scales, kv_tile, tile, end, DIM, WINDOW,
            )  # fmt: skip
        row_sum = add_partial_sums(sums)
    chunk = token * max_chunks + last_tile // CHUNK_PAGES
    at = states + (chunk * (KV_HEADS * GROUP) + head) * (_STATE_HEAD + DIM)
    tl.store(at, row_max, live)
    tl.store(at + 1, row_sum, live)
    tl.store(at[:, None] + _STATE_HEAD + column[None, :], acc, mask)


@triton.jit(do_not_specialize=["tokens", "max_chunks"])
def _chunk_states(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, scales: tl.tensor,
    tma_keys: tl.tensor_descriptor, tma_values: tl.tensor_descriptor,
    work: tl.tensor, states: tl.tensor, tokens: tl.tensor, max_chunks: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    NARROW_ROWS: tl.constexpr, WIDE_ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    kv_head = tl.program_id(0)
    for index in range(tl.program_id(1), tl.load(work), tl.num_programs(1)):
        item = work + _HEADER + 2 * tokens + index * _ITEM
        if WIDE_ROWS is not None and index < tl.load(work + 1):
            _item_state(
                item, kv_head, queries, tma_keys, tma_values, scales, work, states, max_chunks,
                KV_HEADS, GROUP, DIM, WINDOW, WIDE_ROWS, WIDTH, WIDE=True,
            )  # fmt: skip
        else:
            _item_state(
                item, kv_head, queries, keys, values, scales, work, states, max_chunks,
                KV_HEADS, GROUP, DIM, WINDOW, NARROW_ROWS, WIDTH, WIDE=False,
            )  # fmt: skip


@triton.jit(do_not_specialize=["max_chunks"])
def _merge_chunks(
    work: tl.tensor, states: tl.tensor, out: tl.tensor, max_chunks: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    live = head < HEADS
    mask = live[:, None] & (column < DIM)[None, :]
    position = tl.load(work + _HEADER + token)
    first = tl.load(work + _HEADER + tl.num_programs(0) + token)
    first = tl.maximum(first, first_visible_tile(position, WINDOW) // CHUNK_PAGES)
    row_max, row_sum, acc = empty_state(ROWS, WIDTH)
    stop = position // (CHUNK_PAGES * PAGE) + 1
    for start in range(first, stop, _MERGED_AT_ONCE):
        loaded: tl.tuple = ()
        for nth in tl.static_range(_MERGED_AT_ONCE):
            at = states + ((token * max_chunks + start + nth) * HEADS + head) * (_STATE_HEAD + DIM)
            held = live & (start + nth < stop)
            loaded += (
                tl.load(at, held, float("-inf")), tl.load(at + 1, held, 0.0),
                tl.load(at[:, None] + _STATE_HEAD + column[None, :], mask & held[:, None], 0.0),
            )  # fmt: skip
        tl.debug_barrier()  # Issues all the loads now. ptxas would delay each until its use.
        for nth in tl.static_range(0, 3 * _MERGED_AT_ONCE, 3):
            row_max, row_sum, acc = merge_states(
                row_max, row_sum, acc, loaded[nth], loaded[nth + 1], loaded[nth + 2]
            )
    out_at = (token * HEADS + head)[:, None] * DIM + column[None, :]
    tl.store(out + out_at, acc / row_sum[:, None], mask)


def state_words(heads: Heads, max_rows: int, max_length: int) -> int:
    state = int(_STATE_HEAD.value) + heads.dim
    return max_rows * decode_plan.max_chunks(max_length) * heads.query * state


def attend(
    queries: Tensor,
    cache: LayerCache,
    window: int | None,
    out: Tensor,
    *,
    tokens: int,
    work: Tensor,
    states: Tensor,
    heads: Heads,
    max_length: int,
    has_wide: bool,
    card: Card,
) -> None:
    """Fills the first `tokens` rows of `out`. Without `has_wide` the kernel has no path for wide
    (cascade) items, so it needs fewer registers and less shared memory, and occupancy is higher."""
    chunks, width = decode_plan.max_chunks(max_length), max(16, triton.next_power_of_2(heads.dim))
    narrow, wide = decode_plan.item_rows(heads)
    # Enough programs for the usual lengths. Past that, each program takes several items.
    programs = min(tokens * chunks, 4 * tokens + 64, 65535)
    tiles = tma_descriptors(cache, width) if has_wide else (None, None)
    options = fold_options(queries.dtype, wide, width, card)
    is_light = not has_wide and narrow * width <= 16 * 128 and queries.itemsize == 2
    if is_light and (tokens >= 64 or cache.scales is not None):  # Four programs to an SM.
        options |= {"num_stages": 2, "maxnreg": 128}
    launch(
        _chunk_states, (heads.kv, programs), queries, *cache, *tiles, work, states, tokens, chunks,
        heads.kv, heads.group, heads.dim, window, narrow, wide if has_wide else None, width,
        **options,
    )  # fmt: skip
    launch(
        _merge_chunks, (tokens, triton.cdiv(heads.query, 4)), work, states, out, chunks,
        heads.query, heads.dim, window, 4, width, num_warps=4,
    )  # fmt: skip
