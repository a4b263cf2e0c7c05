"""Low-rank adapters: a product down to the rank, and one up again that is added to the output.

The first has too few columns to fill the GPU, so its depth is cut into parts of a fixed length. The
second adds the parts in order. A tile of tokens takes one turn for each adapter that it holds.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.layout import Adapt, LowRank
from rollout.kernels.triton.launch import await_inputs, launch

_PART = tl.constexpr(1024)  # It is part of the arithmetic.
_RANK_STEP = tl.constexpr(16)
_FEW_TOKENS = 512


@triton.jit
def _next_slot(own: tl.tensor, after: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    return 0 * after + SLOTS if SLOTS == 1 else tl.min(tl.where(own > after, own, SLOTS))


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slot_of"])
def _down(
    x: tl.tensor, factors: tl.tensor, slot_of: tl.tensor, parts: tl.tensor, tokens: tl.tensor,
    SLOTS: tl.constexpr, RANK: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    part, rank = tl.program_id(1), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    own = tl.load(slot_of + token, token < tokens, SLOTS)
    slot = tl.min(own)
    while slot < SLOTS:
        is_own, in_rank = (own == slot)[:, None], rank < RANK
        rows = factors + (slot.to(tl.int64) * RANK + rank)[:, None] * DEPTH
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, _PART, STEP):
            at = (part * _PART + first + tl.arange(0, STEP))[None, :]
            left = tl.load(x + token[:, None] * DEPTH + at, is_own & (at < DEPTH), 0.0)
            right = tl.load(rows + at, in_rank[:, None] & (at < DEPTH), 0.0)
            total = tl.dot(left, right.T, total, input_precision="ieee")
        cells = (token * tl.num_programs(1) + part)[:, None] * RANK + rank[None, :]
        tl.store(parts + cells, total, is_own & in_rank[None, :])
        slot = _next_slot(own, slot, SLOTS)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slot_of"])
def _up(
    parts: tl.tensor, factors: tl.tensor, slot_of: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    SLOTS: tl.constexpr, RANK: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    live, in_width = (token < tokens)[:, None], column < WIDTH
    cells = out + token[:, None] * WIDTH + column[None, :]
    own = tl.load(slot_of + token, token < tokens, SLOTS)
    base = tl.load(cells, live & in_width[None, :])
    slot = tl.zeros((), tl.int32) if SLOTS == 1 else tl.min(own)  # Then no load waits for `own`.
    while slot < SLOTS:
        rows = factors + (slot.to(tl.int64) * WIDTH + column)[:, None] * RANK
        change = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in tl.range(0, RANK, _RANK_STEP, num_stages=1, loop_unroll_factor=3):
            rank = (first + tl.arange(0, _RANK_STEP))[None, :]
            right = tl.load(rows + rank, in_width[:, None], 0.0)
            inner = tl.zeros((ROWS, _RANK_STEP), tl.float32)
            for part in tl.static_range(PARTS):
                inner += tl.load(parts + (token * PARTS + part)[:, None] * RANK + rank, live, 0.0)
            change = tl.dot(inner.to(right.dtype), right.T, change, input_precision="ieee")
        is_own = (own == slot)[:, None]
        # The choice also keeps the compiler from starting the dot's sum at `base`.
        result = tl.where(is_own, change, 0.0) + base.to(tl.float32)
        tl.store(cells, result, is_own & in_width[None, :])
        slot = _next_slot(own, slot, SLOTS)


def plan_adapters(slot_of: Tensor, slots: int) -> Adapt:
    tokens = len(slot_of)
    is_few = tokens <= _FEW_TOKENS
    rows = 16 if is_few else 64
    row_tiles = triton.cdiv(tokens, rows)

    def adapt(x: Tensor, adapters: LowRank, out: Tensor) -> None:
        (_, rank, depth), width = adapters.down.shape, out.shape[1]
        count = triton.cdiv(depth, _PART.value)
        parts = x.new_empty(tokens, count, rank, dtype=torch.float32)
        columns = 16 if is_few else min(triton.next_power_of_2(rank), 64)
        step = (512 if is_few else 128) // x.itemsize
        launch(
            _down, (row_tiles, count, triton.cdiv(rank, columns)), x, adapters.down, slot_of, parts,
            tokens, slots, rank, depth, rows, columns, step, num_warps=4, num_stages=5,
        )  # fmt: skip
        columns = 256 if is_few else 128
        launch(
            _up, (triton.cdiv(width, columns), row_tiles), parts, adapters.up, slot_of, out,
            tokens, slots, rank, count, width, rows, columns, num_warps=4,
        )  # fmt: skip

    return adapt
