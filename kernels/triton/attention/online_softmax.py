"""The arithmetic of attention, shared by the decode and the prefill kernel.

A state is (top, total, mixed): the largest score so far in units of log 2, the sum of the weights
and the weighted sum of the values, both relative to `top`. A chunk's tiles are folded into an
empty state in order, and the chunks' states are merged from left to right. Tiles and chunks lie
at absolute positions. A tile or chunk that a query may not see leaves its state exactly as it was.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels.layout import LayerCache
from rollout.kernels.triton.fp8 import widened
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.launch import CHUNK_PAGES, PAGE

_NO_SCORE = tl.constexpr(-1e30)  # Finite, so that two empty states merge without inf - inf.
_LOG2_E = tl.constexpr(1.4426950408889634)


def fold_options(dtype: torch.dtype, rows: int, width: int, card: Card) -> dict[str, int]:
    """How to launch a kernel that folds tiles for this many rows."""
    if dtype == torch.float32:  # No tensor cores, so the operands need many threads' registers.
        return {"num_warps": 16, "num_stages": 1}
    return {
        "num_warps": max(4, rows // 16),
        "num_stages": 2 if card.is_small and width > 128 else 3,
    }


def whole_tiles(cache: LayerCache, width: int) -> list[TensorDescriptor]:
    """The keys and the values, as `fold_whole_tiles` reads them."""
    block = [PAGE.value, width]
    return [TensorDescriptor.from_tensor(pool.flatten(0, 2), block) for pool in cache[:2]]


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    top = tl.full((ROWS,), _NO_SCORE, tl.float32)
    return top, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def first_visible_tile(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return position * 0 if WINDOW is None else tl.maximum(position - WINDOW + 1, 0) // PAGE


@triton.jit
def open_chunk(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An empty state to fold tiles into. Its total is in 16 parts, which `whole_total` adds."""
    top, _, mixed = empty_state(ROWS, WIDTH)
    return top, tl.zeros((ROWS, 16), tl.float32), mixed


@triton.jit
def _halved(terms: tl.tensor) -> tl.tensor:
    """A sum of two has no order. A longer `tl.sum` adds in an order that depends on the layout."""
    return tl.sum(terms.reshape(terms.shape[0], 2, terms.shape[1] // 2), 1)


@triton.jit
def _parts(weights: tl.tensor) -> tl.tensor:
    """Adds a tile's columns four by four: those that one thread holds in any tensor-core layout."""
    return tl.sum(_halved(weights).reshape(weights.shape[0], 16, 2), 2)


@triton.jit
def whole_total(parts: tl.tensor) -> tl.tensor:
    return tl.sum(_halved(_halved(_halved(parts))), 1)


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
def _visibility(positions: tl.tensor, tile: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    distance = positions[:, None] - (tl.arange(0, PAGE) + tile * PAGE)[None, :]
    return distance >= 0 if WINDOW is None else (distance >= 0) & (distance < WINDOW)


@triton.jit
def _scores(queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.dot(queries, keys.T, input_precision="ieee")


@triton.jit
def _fold_tile(
    top: tl.tensor, totals: tl.tensor, mixed: tl.tensor,
    scores: tl.tensor, values: tl.tensor, visible: tl.tensor, DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A row whose top is _NO_SCORE starts afresh, whatever its totals and mixed hold."""
    SCALE: tl.constexpr = DIM**-0.5 * _LOG2_E
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
    decay = tl.where(top == _NO_SCORE, 0.0, tl.exp2(top - new_top))[:, None]
    weights = tl.exp2(tl.fma(scores, SCALE, -new_top[:, None]))
    totals = tl.fma(totals, decay, _parts(weights))
    mixed = tl.dot(weights.to(values.dtype), values, mixed * decay, input_precision="ieee")
    return new_top, totals, mixed


@triton.jit
def fold_masked_tile(
    top: tl.tensor, totals: tl.tensor, mixed: tl.tensor, queries: tl.tensor, positions: tl.tensor,
    keys: tl.tensor, values: tl.tensor, scales: tl.tensor,
    held: tl.tensor, tile: tl.tensor, end: tl.tensor, DIM: tl.constexpr, WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Folds a tile that lies at index `held` of the pools, and is written up to position `end`."""
    WIDTH: tl.constexpr = queries.shape[1]
    written = end - tile * PAGE
    own_keys = widened(_load_tile(keys, held, written, DIM, WIDTH), scales, held, written, 0)
    top, totals, mixed = _fold_tile(
        top, totals, mixed, _scores(queries, own_keys),
        widened(_load_tile(values, held, written, DIM, WIDTH), scales, held, written, 1),
        _visibility(positions, tile, WINDOW), DIM,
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


@triton.jit
def fold_whole_tiles(
    queries: tl.tensor, positions: tl.tensor,
    keys: tl.tensor_descriptor, values: tl.tensor_descriptor, scales: tl.tensor,
    pages: tl.tensor, first: tl.tensor, stop: tl.tensor, kv_head: tl.tensor,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Folds fully written tiles that no query comes before.

    Returns the merged state of the chunks before tile `stop`'s, and then that chunk's open state.
    """
    ROWS: tl.constexpr = queries.shape[0]
    top, total, mixed = empty_state(ROWS, queries.shape[1])
    chunk_top, chunk_totals, chunk_mixed = open_chunk(ROWS, queries.shape[1])
    page = tl.load(pages + first, first < stop)  # A turn early, so that tiles can load ahead.
    for tile in range(first, stop):
        held = page * KV_HEADS + kv_head
        row = held * PAGE
        page = tl.load(pages + tile + 1, tile + 1 < stop)
        # Merging at the end of a turn, or zeroing the chunk, would make the assembler wait after
        # every tensor-core instruction.
        if tile == tile // CHUNK_PAGES * CHUNK_PAGES:
            top, total, mixed = merge_states(
                top, total, mixed, chunk_top, whole_total(chunk_totals), chunk_mixed
            )
            chunk_top = tl.full((ROWS,), _NO_SCORE, tl.float32)
        chunk_top, chunk_totals, chunk_mixed = _fold_tile(
            chunk_top, chunk_totals, chunk_mixed,
            _scores(queries, widened(keys.load([row, 0]), scales, held, PAGE, 0)),
            widened(values.load([row, 0]), scales, held, PAGE, 1),
            None if WINDOW is None else _visibility(positions, tile, WINDOW), DIM,
        )  # fmt: skip
    if stop % CHUNK_PAGES == 0:
        top, total, mixed = merge_states(
            top, total, mixed, chunk_top, whole_total(chunk_totals), chunk_mixed
        )
        chunk_top = tl.full((ROWS,), _NO_SCORE, tl.float32)
    return top, total, mixed, chunk_top, chunk_totals, chunk_mixed
