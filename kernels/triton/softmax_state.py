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


def fold_options(dtype: torch.dtype, rows: int, stages: int) -> dict[str, int]:
    """How to launch a kernel that calls `fold_tile` on this many rows."""
    if dtype == torch.float32:  # No tensor cores, so the operands need many threads' registers.
        return {"num_warps": 16, "num_stages": 1}
    return {"num_warps": max(4, rows // 16), "num_stages": stages}


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top = tl.full((ROWS,), _NO_SCORE, tl.float32)
    return top, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def first_visible_tile(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return position * 0 if WINDOW is None else tl.maximum(position - WINDOW + 1, 0) // PAGE


@triton.jit
def open_chunk(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An empty state to fold tiles into. Its totals are 16 equal columns: see `fold_tile`."""
    top, _, mixed = empty_state(ROWS, WIDTH)
    return top, tl.zeros((ROWS, 16), tl.float32), mixed


@triton.jit
def _load_tile(
    pool: tl.tensor, tile: tl.tensor, written: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Reads the first `written` slots. The others may hold NaN, and 0 * NaN is NaN."""
    place, column = tl.arange(0, PAGE)[:, None], tl.arange(0, WIDTH)[None, :]
    live = place < written
    if WIDTH != DIM:
        live &= column < DIM
    return tl.load(pool + tile.to(tl.int64) * (PAGE * DIM) + (place * DIM + column), live, 0.0)


@triton.jit
def visibility(positions: tl.tensor, tile: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    distance = positions[:, None] - (tl.arange(0, PAGE) + tile * PAGE)[None, :]
    return distance >= 0 if WINDOW is None else (distance >= 0) & (distance < WINDOW)


@triton.jit
def fold_tile(
    top: tl.tensor, totals: tl.tensor, mixed: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, visible: tl.tensor, DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    SCALE: tl.constexpr = DIM**-0.5 * _LOG2_E
    scores = tl.dot(queries, keys.T, input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
    decay = tl.exp2(top - new_top)[:, None]
    weights = tl.exp2(tl.fma(scores, SCALE, -new_top[:, None])).to(queries.dtype)
    # The row sum is a product with ones. `tl.sum` would add in an order that depends on the layout.
    ones = tl.full((PAGE, 16), 1.0, queries.dtype)
    totals = tl.dot(weights, ones, totals * decay, input_precision="ieee")
    return new_top, totals, tl.dot(weights, values, mixed * decay, input_precision="ieee")


@triton.jit
def fold_masked_tile(
    top: tl.tensor, totals: tl.tensor, mixed: tl.tensor, queries: tl.tensor, positions: tl.tensor,
    keys: tl.tensor, values: tl.tensor, held: tl.tensor, tile: tl.tensor, end: tl.tensor,
    DIM: tl.constexpr, WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Folds a tile that lies at index `held` of the pools, and is written up to position `end`."""
    WIDTH: tl.constexpr = queries.shape[1]
    top, totals, mixed = fold_tile(
        top, totals, mixed, queries,
        _load_tile(keys, held, end - tile * PAGE, DIM, WIDTH),
        _load_tile(values, held, end - tile * PAGE, DIM, WIDTH),
        visibility(positions, tile, WINDOW), DIM,
    )  # fmt: skip
    return top, totals, mixed


@triton.jit
def merge_states(
    top: tl.tensor, total: tl.tensor, mixed: tl.tensor,
    next_top: tl.tensor, next_total: tl.tensor, next_mixed: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    new_top = tl.maximum(top, next_top)
    old, new = tl.exp2(top - new_top), tl.exp2(next_top - new_top)
    total = tl.fma(total, old, next_total * new)
    return new_top, total, tl.fma(mixed, old[:, None], next_mixed * new[:, None])
