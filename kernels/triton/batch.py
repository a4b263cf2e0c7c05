"""What moves a batch from one decode step to the next, so that the host need not."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import batch, history
from rollout.kernels.batch import Draws
from rollout.kernels.triton.launch import PAGE, await_inputs, launch

_LAST_DRAWN, _DONE = tl.constexpr(batch.LAST_DRAWN), tl.constexpr(batch.DONE)
_STOP_IDS = tl.constexpr(batch.LISTED_STOP_IDS)
_OFFSET = tl.constexpr(history.OFFSET)
_FIRST_FACTOR = tl.constexpr(history.FIRST_FACTOR)
_SECOND_FACTOR = tl.constexpr(history.SECOND_FACTOR)
# One element for each thread. A thread with a copy of another's could read what that one wrote.
_WARP = tl.constexpr(32)
_RECORDED_AT_ONCE = tl.constexpr(1024)


@triton.jit(do_not_specialize=["tokens"])
def _next_inputs(
    columns: tl.tensor, state: tl.tensor, out: tl.tensor, tokens: tl.tensor, GROUPS: tl.constexpr
) -> None:
    await_inputs()
    nth = tl.program_id(0) * _WARP + tl.arange(0, _WARP)
    at, out, exists = columns + nth, out + nth, nth < tokens
    token, row = tl.load(at, exists, 0), tl.load(at + tokens, exists, 0)
    position = tl.load(at + 2 * tokens, exists, 0)
    token = tl.where(token == _LAST_DRAWN, tl.load(state + row * 3 + 2).to(tl.int32), token)
    is_live = (token != _DONE) & (row > 0)
    tl.store(out, tl.where(is_live, token, 0), exists)
    tl.store(out + tokens, is_live.to(tl.int32), exists)
    tl.store(out + 2 * tokens, position, exists)
    tl.store(at, _LAST_DRAWN, exists)
    tl.store(at + 2 * tokens, position + 1, exists)
    for group in tl.static_range(GROUPS):
        slot = tl.load(at + (4 + group) * tokens, exists)
        next_page = tl.load(at + (4 + GROUPS + group) * tokens, exists)
        tl.store(out + (3 + group) * tokens, slot, exists)
        slot = tl.where((position + 1) % PAGE == 0, next_page * PAGE, slot + 1)
        tl.store(at + (4 + group) * tokens, slot, exists)


@triton.jit(
    do_not_specialize=["records", "ring_width", "width"],
    do_not_specialize_on_alignment=["cursors"],
)
def _record(
    ring: tl.tensor, cursors: tl.tensor, values: tl.tensor, lengths: tl.tensor,
    records: tl.tensor, ring_width: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    cursor = tl.load(cursors + row)
    length = tl.where(cursor < 0, 0, width if lengths is None else tl.load(lengths + row))
    target = ring + (cursor % records).to(tl.int64) * ring_width
    for first in range(0, length, _RECORDED_AT_ONCE):
        nth = first + tl.arange(0, _RECORDED_AT_ONCE)
        tl.store(target + nth, tl.load(values + row * width + nth, nth < length), nth < length)


@triton.jit(
    do_not_specialize=["size", "counted", "vocab"],
    do_not_specialize_on_alignment=["rows", "positions", "cursors", "strides", "stop_ids"],
)
def _advance(
    state: tl.tensor, rows: tl.tensor, positions: tl.tensor, cursors: tl.tensor, strides: tl.tensor,
    stop_ids: tl.tensor, tokens: tl.tensor, counts: tl.tensor, size: tl.tensor,
    counted: tl.tensor, vocab: tl.tensor,
) -> None:  # fmt: skip
    await_inputs()
    nth = tl.program_id(0) * _WARP + tl.arange(0, _WARP)
    exists = nth < size
    row, token = tl.load(rows + nth, exists, 0).to(tl.int64), tl.load(tokens + nth, exists, 0)
    position, at = tl.load(positions + nth, exists, 0), state + row * 3
    cursor = tl.load(cursors + nth, exists) + tl.load(strides + nth, exists)
    is_done = (token < 0) | (tl.load(at + 2) == _DONE)
    for listed in tl.static_range(_STOP_IDS):
        is_done |= token == tl.load(stop_ids + listed * size + nth, exists, -1)
    token = tl.maximum(token, 0)
    word = (position.to(tl.uint64) << 32 | token.to(tl.uint64)) + _OFFSET
    word = (word ^ word >> 30) * _FIRST_FACTOR
    word = (word ^ word >> 27) * _SECOND_FACTOR
    tl.store(at + 1, tl.load(at + 1) + (word ^ word >> 31).to(tl.int64, bitcast=True), exists)
    tl.store(at + 2, tl.where(is_done, _DONE, token), exists)
    if counts is not None:
        count, is_counted = counts + row * vocab + token, exists & (row < counted)
        tl.store(count, tl.load(count, is_counted) + 2, is_counted)
    tl.store(positions + nth, position + 1, exists)
    tl.store(cursors + nth, cursor, exists)


def next_inputs(columns: Tensor, state: Tensor) -> Tensor:
    groups, tokens = len(columns) // 2 - 2, columns.shape[1]
    out = columns.new_zeros(3 + groups, tokens)  # Under `compile_only`, torch still indexes by it.
    grid = (triton.cdiv(tokens, _WARP.value),)
    launch(_next_inputs, grid, columns, state, out, tokens, groups, num_warps=1)
    return out


def record(ring: Tensor, cursors: Tensor, values: Tensor, lengths: Tensor | None = None) -> None:
    rows, width = values.shape
    launch(_record, (rows,), ring, cursors, values, lengths, *ring.shape, width, num_warps=4)


def advance(state: Tensor, draws: Draws, tokens: Tensor, counts: Tensor | None) -> None:
    size, shape = len(tokens), (0, 0) if counts is None else counts.shape
    grid = (triton.cdiv(size, _WARP.value),)
    launch(_advance, grid, state, *draws, tokens, counts, size, *shape, num_warps=1)
