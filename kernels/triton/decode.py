"""Attention for rows of one token: every chunk in parallel, then a merge.

Tokens that see the very same chunk, such as the samples of one prompt, are stacked into one work
item, so that the chunk is read once for all of them.

The work list is one int32 array: the number of items, each token's position, the items, and the
tokens that the items name. Its size is read on the device, so one CUDA graph serves any lengths.
"""

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels import layout
from rollout.kernels.layout import Heads, LayerCache, unroll
from rollout.kernels.triton.launch import CHUNK_PAGES, PAGE, await_inputs, launch
from rollout.kernels.triton.softmax_state import (
    empty_state,
    first_visible_tile,
    fold_masked_tile,
    fold_options,
    merge_states,
    open_chunk,
)
from rollout.kernels.triton.tiling import Card

_CHUNK = layout.CHUNK_PAGES * layout.PAGE
_ITEM = tl.constexpr(4 + layout.CHUNK_PAGES)  # First member, members, chunk, end; then the pages.
_STATE_HEAD = tl.constexpr(4)  # A stored state is top, total and padding to 16 bytes; then mixed.


@triton.jit(do_not_specialize=["tokens", "max_chunks"])
def _chunk_states(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, work: tl.tensor, states: tl.tensor,
    tokens: tl.tensor, max_chunks: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    kv_head = tl.program_id(0)
    row, column = tl.arange(0, ROWS), tl.arange(0, WIDTH)
    head = kv_head * GROUP + row % GROUP
    for index in range(tl.program_id(1), tl.load(work), tl.num_programs(1)):
        item = work + 1 + tokens + index * _ITEM
        members, chunk, end = tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
        live = row < members * GROUP
        cells = live[:, None] & (column < DIM)[None, :]
        token = tl.load(work + tl.load(item) + tl.minimum(row // GROUP, members - 1)).to(tl.int64)
        first_tile = chunk * CHUNK_PAGES
        if WINDOW is None:
            positions = tl.zeros((ROWS,), tl.int32) + (end - 1)
        else:
            positions = tl.load(work + 1 + token)
            first_tile = tl.maximum(first_tile, first_visible_tile(tl.min(positions), WINDOW))
        query_at = (token * (KV_HEADS * GROUP) + head)[:, None] * DIM + column[None, :]
        item_queries = tl.load(queries + query_at, cells, 0.0)
        top, totals, mixed = open_chunk(ROWS, WIDTH)
        for tile in range(first_tile, tl.cdiv(end, PAGE)):
            held = tl.load(item + 4 + (tile - chunk * CHUNK_PAGES)) * KV_HEADS + kv_head
            top, totals, mixed = fold_masked_tile(
                top, totals, mixed, item_queries, positions,
                keys, values, held, tile, end, DIM, WINDOW,
            )  # fmt: skip
        at = ((token * max_chunks + chunk) * (KV_HEADS * GROUP) + head) * (_STATE_HEAD + DIM)
        tl.store(states + at, top, live)
        tl.store(states + at + 1, tl.max(totals, 1), live)
        tl.store(states + at[:, None] + _STATE_HEAD + column[None, :], mixed, cells)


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
    cells = live[:, None] & (column < DIM)[None, :]
    position = tl.load(work + 1 + token)
    first = first_visible_tile(position, WINDOW) // CHUNK_PAGES
    top, total, mixed = empty_state(ROWS, WIDTH)
    for chunk in tl.range(first, position // (CHUNK_PAGES * PAGE) + 1, num_stages=4):
        at = states + ((token * max_chunks + chunk) * HEADS + head) * (_STATE_HEAD + DIM)
        top, total, mixed = merge_states(
            top, total, mixed, tl.load(at, live, 0.0), tl.load(at + 1, live, 1.0),
            tl.load(at[:, None] + _STATE_HEAD + column[None, :], cells, 0.0),
        )  # fmt: skip
    out_at = (token * HEADS + head)[:, None] * DIM + column[None, :]
    tl.store(out + out_at, mixed / total[:, None], cells)


def _item_rows(heads: Heads) -> int:
    """Room for eight tokens. More would slow the many items that hold just one."""
    group = int(triton.next_power_of_2(heads.group))
    return max(16, min(8 * group, 64), group)


def _max_chunks(max_length: int) -> int:
    return -(-max_length // _CHUNK)


def work_words(max_rows: int, max_length: int) -> int:
    return 1 + max_rows * (1 + _max_chunks(max_length) * (int(_ITEM.value) + 1))


def state_words(heads: Heads, max_rows: int, max_length: int) -> int:
    return max_rows * _max_chunks(max_length) * heads.query * (int(_STATE_HEAD.value) + heads.dim)


def work_list(
    positions: NDArray[np.int64], pages: NDArray[np.int32], heads: Heads
) -> NDArray[np.int32]:
    token, chunk = unroll(positions // _CHUNK + 1)
    end = np.minimum(positions[token] + 1, (chunk + 1) * _CHUNK)
    tiles = chunk[:, None] * layout.CHUNK_PAGES + np.arange(layout.CHUNK_PAGES)
    held = pages[token[:, None], np.minimum(tiles, (end[:, None] - 1) // layout.PAGE)]

    order = np.lexsort((held[:, -1], chunk * _CHUNK - end))  # Longest first; equal ones together.
    views = np.column_stack((chunk, end, held))[order]
    index = np.arange(len(order))
    differs = np.ones(len(order), bool)
    differs[1:] = (views[1:] != views[:-1]).any(1)
    nth = index - np.maximum.accumulate(index * differs)
    firsts = np.flatnonzero(nth % (_item_rows(heads) // heads.group) == 0)

    members_at = 1 + len(positions) + len(firsts) * _ITEM.value
    items = np.column_stack(
        (members_at + firsts, np.diff(firsts, append=len(order)), views[firsts])
    )
    return np.concatenate(([len(items)], positions, items.ravel(), token[order]), dtype=np.int32)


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
    card: Card,
) -> None:
    """Fills the first `tokens` rows of `out`."""
    chunks, width = _max_chunks(max_length), max(16, triton.next_power_of_2(heads.dim))
    # Enough programs for the usual lengths. Past that, each program takes several items.
    programs = min(tokens * chunks, 4 * tokens + 64, 65535)
    launch(
        _chunk_states, (heads.kv, programs), queries, *cache, work, states, tokens, chunks,
        heads.kv, heads.group, heads.dim, window, _item_rows(heads), width,
        **fold_options(queries.dtype, _item_rows(heads), stages=3 if card.is_small else 5),
    )  # fmt: skip
    launch(
        _merge_chunks, (tokens, triton.cdiv(heads.query, 4)), work, states, out, chunks,
        heads.query, heads.dim, window, 4, width, num_warps=4,
    )  # fmt: skip
