"""Decode attention, as in Flash-Decoding: chunks of keys in parallel, then a merge of their states.

The chunks have a fixed size, where the usual split-KV picks one by the batch and so changes bits.
A work item that several rows share reads their common prefix once, which is cascade attention.
The work list's size is read on the device, so one CUDA graph serves any lengths.
"""

from collections.abc import Callable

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
    merge_sinks,
    merge_states,
    open_chunk,
    tma_descriptors,
)
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.launch import CHUNK_PAGES, PAGE, await_inputs, launch, prefetch_run
from rollout.kernels.triton.quantise import Fp8Copy, store_row_fp8

_HEADER = tl.constexpr(decode_plan.HEADER_WORDS)
_TOKEN = tl.constexpr(decode_plan.TOKEN_WORDS)
_ITEM = tl.constexpr(decode_plan.ITEM_WORDS)
STATE_HEAD = tl.constexpr(4)  # A stored state is max, sum, padding to 16 bytes, and then acc.
_MERGED_AT_ONCE = tl.constexpr(8)
_PROGRAMS_PER_SM = 4


@triton.jit
def _item_state(
    item: tl.tensor, first: tl.tensor, members: tl.tensor, kv_head: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, scales: tl.tensor,
    work: tl.tensor, token_positions: tl.tensor, is_live: tl.tensor, states: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, WIDE: tl.constexpr, HAS_DRAFTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Stores the states of so many of the item's tokens, and returns their accumulators."""
    row, column = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    block_table = work + tl.load(item + 2)
    first_tile, end, leader = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    head, live = kv_head * GROUP + row % GROUP, row < members * GROUP
    # The first token is stored in the item too, so that an item of one token needs no second load.
    listed = work + tl.load(item) + first + row // GROUP
    token = tl.load(listed, live & (first + members > 1), leader).to(tl.int64)
    mask = live[:, None] & (column < DIM)[None, :]
    last_tile = (end - 1) // PAGE
    state = (tl.load(work + _HEADER + token) + last_tile // CHUNK_PAGES).to(tl.int64)
    positions = tl.load(token_positions + token)
    if HAS_DRAFTS:
        end = tl.minimum(end, tl.max(tl.where(tl.load(is_live + token) > 0, positions + 1, 0)))
    elif not WIDE:
        end = tl.minimum(end, tl.load(token_positions + leader) + 1)
        end = tl.where((members > 1) | (tl.load(is_live + leader) > 0), end, 0)
        if WINDOW is None:
            positions = tl.zeros((ROWS,), tl.int32) + (end - 1)
    if WINDOW is not None:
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
        for tile in range(first_tile, tl.cdiv(end, PAGE)):
            kv_tile = page * KV_HEADS + kv_head
            page = tl.load(block_table + tl.minimum(tile + 1, last_tile))
            row_max, sums, acc = fold_masked_tile(
                row_max, sums, acc, item_queries, positions,
                keys, values, scales, kv_tile, tile, end, DIM, WINDOW,
            )  # fmt: skip
        row_sum = add_partial_sums(sums)
    at = states + (state * (KV_HEADS * GROUP) + head) * (STATE_HEAD + DIM)
    tl.store(at, row_max, live)
    tl.store(at + 1, row_sum, live)
    tl.store(at[:, None] + STATE_HEAD + column[None, :], acc, mask)
    return acc


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["positions", "is_live"])
def _chunk_states(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, scales: tl.tensor,
    tma_keys: tl.tensor_descriptor, tma_values: tl.tensor_descriptor,
    work: tl.tensor, positions: tl.tensor, is_live: tl.tensor, states: tl.tensor, tokens: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    NARROW_ROWS: tl.constexpr, WIDE_ROWS: tl.constexpr, WIDTH: tl.constexpr,
    FIRST_WAVE: tl.constexpr, HAS_DRAFTS: tl.constexpr,
) -> None:  # fmt: skip
    """The first wave prefetches its first tile into L2 while the previous kernel is still running.
    No kernel writes the work list, so it may be read then."""
    kv_head, items = tl.program_id(0), work + _HEADER + _TOKEN * tokens
    if tl.program_id(1) < tl.minimum(tl.load(work), FIRST_WAVE):
        first = items + tl.program_id(1) * _ITEM
        page = tl.load(work + tl.load(first + 2) + tl.load(first + 3)).to(tl.int64)
        at = (page * KV_HEADS + kv_head) * (PAGE * DIM)
        TILE_BYTES: tl.constexpr = PAGE * DIM * keys.dtype.element_ty.primitive_bitwidth // 8
        prefetch_run(keys + at, TILE_BYTES)
        prefetch_run(values + at, TILE_BYTES)
    await_inputs()
    for index in range(tl.program_id(1), tl.load(work), tl.num_programs(1)):
        item = items + index * _ITEM
        members = tl.load(item + 1)
        if WIDE_ROWS is not None and index < tl.load(work + 1):
            _item_state(
                item, 0, members, kv_head, queries, tma_keys, tma_values, scales,
                work, positions, is_live, states,
                KV_HEADS, GROUP, DIM, WINDOW, WIDE_ROWS, WIDTH, WIDE=True, HAS_DRAFTS=False,
            )  # fmt: skip
        elif not HAS_DRAFTS:
            _item_state(
                item, 0, members, kv_head, queries, keys, values, scales,
                work, positions, is_live, states,
                KV_HEADS, GROUP, DIM, WINDOW, NARROW_ROWS, WIDTH, WIDE=False, HAS_DRAFTS=False,
            )  # fmt: skip
        else:
            done, at_once = 0, members
            while done < members:
                acc = _item_state(
                    item, done, at_once, kv_head, queries, keys, values, scales,
                    work, positions, is_live, states,
                    KV_HEADS, GROUP, DIM, WINDOW, NARROW_ROWS, WIDTH, WIDE=False, HAS_DRAFTS=True,
                )  # fmt: skip
                # A draft's values may not be finite, and a mask cannot hide those from the tokens
                # before it, as 0 * NaN is NaN. The tokens are then done again, one by one.
                is_spoilt = False
                if at_once > 1:
                    is_spoilt = tl.max((acc != acc).to(tl.int32)) > 0
                done, at_once = tl.where(is_spoilt, 0, done + at_once), 1


@triton.jit(do_not_specialize_on_alignment=["positions", "is_live"])
def _merge_chunks(
    work: tl.tensor, positions: tl.tensor, is_live: tl.tensor, states: tl.tensor, out: tl.tensor,
    out_codes: tl.tensor, out_scales: tl.tensor, sinks: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    head, column = tl.program_id(1) + tl.arange(0, 1), tl.arange(0, WIDTH)[None, :]
    position, first_state = tl.load(positions + token), tl.load(work + _HEADER + token).to(tl.int64)
    first = tl.load(work + _HEADER + tl.num_programs(0) + token)
    first = tl.maximum(first, first_visible_tile(position, WINDOW) // CHUNK_PAGES)
    row_max, row_sum, acc = empty_state(1, WIDTH)
    stop = tl.where(tl.load(is_live + token) > 0, position // (CHUNK_PAGES * PAGE) + 1, 0)
    for start in range(first, stop, _MERGED_AT_ONCE):
        loaded: tl.tuple = ()
        for nth in tl.static_range(_MERGED_AT_ONCE):
            at = states + ((first_state + start + nth) * HEADS + head) * (STATE_HEAD + DIM)
            held = start + nth < stop
            loaded += (
                tl.load(at, held, float("-inf")), tl.load(at + 1, held, 0.0),
                tl.load(at[:, None] + STATE_HEAD + column, (column < DIM) & held, 0.0),
            )  # fmt: skip
        tl.debug_barrier()  # Issues all the loads now. ptxas would delay each until its use.
        for nth in tl.static_range(0, 3 * _MERGED_AT_ONCE, 3):
            row_max, row_sum, acc = merge_states(
                row_max, row_sum, acc, loaded[nth], loaded[nth + 1], loaded[nth + 2]
            )
    if sinks is not None:
        row_max, row_sum, acc = merge_sinks(row_max, row_sum, acc, sinks + head)
    out_at = (token * HEADS + head)[:, None] * DIM + column
    tl.store(out + out_at, acc / tl.where(stop > 0, row_sum, 1.0)[:, None], column < DIM)
    if out_codes is not None:
        result = (acc / tl.where(stop > 0, row_sum, 1.0)[:, None]).to(out.dtype.element_ty)
        store_row_fp8(out_codes, out_scales, result, token, tl.program_id(1) * DIM, HEADS * DIM)


def state_words(heads: Heads) -> int:
    """Of one token and chunk."""
    return heads.query * (int(STATE_HEAD.value) + heads.value_dim)


def attend(
    queries: Tensor,
    cache: LayerCache,
    window: int | None,
    out: Tensor,
    *,
    tokens: int,
    work: Tensor,
    progress: tuple[Tensor, Tensor],
    states: Tensor,
    heads: Heads,
    max_length: int,
    has_wide: bool,
    has_drafts: bool,
    card: Card,
    prefill: Callable[..., None] | None,
    fp8: Fp8Copy,
    sinks: Tensor | None,
) -> None:
    """Fills the first `tokens` rows of `out`. Without `has_wide` the kernel has no path for wide
    (cascade) items, so it needs fewer registers and less shared memory, and occupancy is higher.
    Likewise it has none for a token's drafts in one item, unless it `has_drafts`.

    `prefill` launches the step's prefill attention. That is bound by arithmetic and this by
    bandwidth, so where both fit on an SM they run side by side.
    """
    chunks, width = decode_plan.max_chunks(max_length), max(16, triton.next_power_of_2(heads.dim))
    narrow, wide = decode_plan.item_rows(heads)
    # Enough programs for the usual lengths. Past that, each program takes several items.
    programs = min(tokens * chunks, 4 * tokens + 64, 65535)
    tiles = tma_descriptors(cache, width) if has_wide else (None, None)
    options = fold_options(queries.dtype, wide if has_wide else narrow, width, card)
    is_light = not has_wide and narrow * width <= 16 * 128 and queries.itemsize == 2
    is_plain = cache.scales is None
    overlaps = prefill is not None and is_light and is_plain and not card.is_small
    if is_light:  # So few registers leave room for `_PROGRAMS_PER_SM`.
        options |= {"num_stages": 3 if tokens <= 64 and is_plain else 2, "maxnreg": 128}
    elif not has_wide and tokens > 64:  # With fewer stages, several programs fit on an SM.
        options["num_stages"] = min(options["num_stages"], 2)
    if overlaps:  # One program to an SM, beside one of the prefill's, still fills the bandwidth.
        programs, options["num_stages"] = min(programs, max(card.processors // heads.kv, 1)), 4
    launch(
        _chunk_states, (heads.kv, programs), queries, *cache, *tiles, work, *progress, states,
        tokens, heads.kv, heads.group, heads.dim, window, narrow, wide if has_wide else None, width,
        _PROGRAMS_PER_SM * card.processors // heads.kv, has_drafts, **options,
    )  # fmt: skip
    if prefill is not None:
        prefill(overlaps=overlaps)
    merge_chunks(tokens, work, progress, states, out, heads, window, fp8, sinks)


def merge_chunks(
    tokens: int,
    work: Tensor,
    progress: tuple[Tensor, Tensor],
    states: Tensor,
    out: Tensor,
    heads: Heads,
    window: int | None,
    fp8: Fp8Copy,
    sinks: Tensor | None,
) -> None:
    width = max(16, triton.next_power_of_2(heads.value_dim))
    launch(
        _merge_chunks, (tokens, heads.query), work, *progress, states, out, *fp8, sinks,
        heads.query, heads.value_dim, window, width, num_warps=4 if width > 256 else 1,
    )  # fmt: skip
