"""The arithmetic of attention, shared by the decode and the prefill kernel.

A state is (top, total, mixed): the largest score so far in units of log 2, the sum of the weights
and the weighted sum of the values, both relative to `top`. A chunk's tiles are folded into an
empty state in order, and the chunks' states are merged from left to right. Tiles and chunks lie
at absolute positions. A tile or chunk that a query may not see leaves its state exactly as it was.
"""

import torch
import triton
import triton.language as tl

from rollout.kernels.triton.launch import PAGE

_NO_SCORE = tl.constexpr(-1e30)  # Finite, so that two empty states merge without inf - inf.
_LOG2_E = tl.constexpr(1.4426950408889634)


def fold_options(dtype: torch.dtype, rows: int) -> dict[str, int]:
    """How to launch a kernel that calls `chunk_state` on this many rows."""
    if dtype == torch.float32:  # No tensor cores, so the operands need many threads' registers.
        return {"num_warps": 16, "num_stages": 1}
    return {"num_warps": max(4, rows // 16), "num_stages": 3}


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top = tl.full((ROWS,), _NO_SCORE, tl.float32)
    return top, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def first_visible_tile(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return position * 0 if WINDOW is None else tl.maximum(position - WINDOW + 1, 0) // PAGE


@triton.jit
def chunk_state(
    queries: tl.tensor, positions: tl.tensor, keys: tl.tensor, values: tl.tensor, pages: tl.tensor,
    first_tile: tl.tensor, end: tl.tensor,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Folds the keys from `first_tile` up to position `end`. `pages[t]` holds tile `t`."""
    ROWS: tl.constexpr = queries.shape[0]
    WIDTH: tl.constexpr = queries.shape[1]
    SCALE: tl.constexpr = DIM**-0.5 * _LOG2_E
    top, _, mixed = empty_state(ROWS, WIDTH)
    # The row sum is a product with ones. `tl.sum` would add in an order that depends on ROWS.
    totals = tl.zeros((ROWS, 16), tl.float32)
    ones = tl.full((PAGE, 16), 1.0, queries.dtype)
    place, column = tl.arange(0, PAGE), tl.arange(0, WIDTH)
    for tile in range(first_tile, tl.cdiv(end, PAGE)):
        key_positions = tile * PAGE + place
        page = tl.load(pages + tile).to(tl.int64)
        at = page * (KV_HEADS * PAGE * DIM) + (place[:, None] * DIM + column[None, :])
        written = (key_positions < end)[:, None]  # Other slots may hold NaN, and 0 * NaN is NaN.
        if WIDTH != DIM:
            written &= (column < DIM)[None, :]
        scores = tl.dot(queries, tl.load(keys + at, written, 0.0).T, input_precision="ieee")
        visible = key_positions[None, :] <= positions[:, None]
        if WINDOW is not None:
            visible &= key_positions[None, :] > positions[:, None] - WINDOW
        scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        decay = tl.exp2(top - new_top)[:, None]
        weights = tl.exp2(tl.fma(scores, SCALE, -new_top[:, None])).to(queries.dtype)
        tile_values = tl.load(values + at, written, 0.0)
        mixed = tl.dot(weights, tile_values, mixed * decay, input_precision="ieee")
        totals = tl.dot(weights, ones, totals * decay, input_precision="ieee")
        top = new_top
    return top, tl.max(totals, 1), mixed


@triton.jit
def merge_states(
    top: tl.tensor, total: tl.tensor, mixed: tl.tensor,
    next_top: tl.tensor, next_total: tl.tensor, next_mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    new_top = tl.maximum(top, next_top)
    old, new = tl.exp2(top - new_top), tl.exp2(next_top - new_top)
    total = tl.fma(total, old, next_total * new)
    return new_top, total, tl.fma(mixed, old[:, None], next_mixed * new[:, None])
