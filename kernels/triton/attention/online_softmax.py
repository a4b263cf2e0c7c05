"""Online softmax, as in FlashAttention: the arithmetic that decode and prefill share.

A query's state is the running max of its scores in units of log 2 (`row_max`), the running sum of
their exponentials (`row_sum`), and the accumulator of the values weighted by those (`acc`). A
chunk's tiles are folded into an empty state in order, and the chunks' states are merged from left
to right. Tiles and chunks lie at absolute positions, so the order does not depend on the batch. A
tile or chunk that is masked out leaves the state exactly as it was.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels.layout import LayerCache
from rollout.kernels.triton.fp8 import from_fp8
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.launch import CHUNK_PAGES, PAGE

NO_SCORE = tl.constexpr(-1e30)  # Finite, so that two empty states merge without inf - inf.
LOG2_E = tl.constexpr(1.4426950408889634)


def fold_options(dtype: torch.dtype, rows: int, width: int, card: Card) -> dict[str, int]:
    """How to launch a kernel that folds tiles for this many rows."""
    if dtype == torch.float32:  # No tensor cores, so the operands need many threads' registers.
        return {"num_warps": 16, "num_stages": 1}
    if width > 256:  # Shared memory holds only one tile of keys and one of values.
        return {"num_warps": 8, "num_stages": 1}
    return {
        "num_warps": max(8 if rows * width > 64 * 128 else 4, rows // 16),  # Or sums would spill.
        "num_stages": 2 if card.is_small and width > 128 else 3,
    }


def tma_descriptors(cache: LayerCache, width: int) -> list[TensorDescriptor]:
    """Of the key pool and the value pool. `fold_full_tiles` loads a tile of each by TMA."""
    block = [PAGE.value, width]
    return [TensorDescriptor.from_tensor(pool.flatten(0, 2), block) for pool in cache[:2]]


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row_max = tl.full((ROWS,), NO_SCORE, tl.float32)
    return row_max, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)


@triton.jit
def first_visible_tile(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return position * 0 if WINDOW is None else tl.maximum(position - WINDOW + 1, 0) // PAGE


@triton.jit
def open_chunk(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An empty state to fold tiles into. Its running sum is kept as 16 partial sums a row."""
    row_max, _, acc = empty_state(ROWS, WIDTH)
    return row_max, tl.zeros((ROWS, 16), tl.float32), acc


@triton.jit
def _halved(terms: tl.tensor) -> tl.tensor:
    """Adds columns in pairs. A longer `tl.sum` would add in an order that follows the layout."""
    return tl.sum(terms.reshape(terms.shape[0], 2, terms.shape[1] // 2), 1)


@triton.jit
def _partial_sums(probs: tl.tensor) -> tl.tensor:
    """Adds a tile's columns four by four: those that one thread holds in any tensor-core layout."""
    return tl.sum(_halved(probs).reshape(probs.shape[0], 16, 2), 2)


@triton.jit
def add_partial_sums(parts: tl.tensor) -> tl.tensor:
    return tl.sum(_halved(_halved(_halved(parts))), 1)


@triton.jit
def _load_tile(
    pool: tl.tensor, tile: tl.tensor, written: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """Reads the first `written` slots. The others may hold NaN, and 0 * NaN is NaN."""
    offset, column = tl.arange(0, PAGE)[:, None], tl.arange(0, WIDTH)[None, :]
    live = offset < written
    if WIDTH != DIM:
        live &= column < DIM
    return tl.load(pool + tile.to(tl.int64) * (PAGE * DIM) + (offset * DIM + column), live, 0.0)


@triton.jit
def _visibility(positions: tl.tensor, tile: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    distance = positions[:, None] - (tl.arange(0, PAGE) + tile * PAGE)[None, :]
    return distance >= 0 if WINDOW is None else (distance >= 0) & (distance < WINDOW)


@triton.jit
def _scores(queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.dot(queries, keys.T, input_precision="ieee")


@triton.jit
def _fold_tile(
    row_max: tl.tensor, sums: tl.tensor, acc: tl.tensor,
    scores: tl.tensor, values: tl.tensor, visible: tl.tensor, DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One online softmax step. A row whose max is NO_SCORE ignores its old sums and acc."""
    SCALE: tl.constexpr = DIM**-0.5 * LOG2_E
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    rescale = tl.where(row_max == NO_SCORE, 0.0, tl.exp2(row_max - new_max))[:, None]
    probs = tl.exp2(tl.fma(scores, SCALE, -new_max[:, None]))
    sums = tl.fma(sums, rescale, _partial_sums(probs))
    acc = tl.dot(probs.to(values.dtype), values, acc * rescale, input_precision="ieee")
    return new_max, sums, acc


@triton.jit
def fold_masked_tile(
    row_max: tl.tensor, sums: tl.tensor, acc: tl.tensor, queries: tl.tensor, positions: tl.tensor,
    keys: tl.tensor, values: tl.tensor, scales: tl.tensor,
    kv_tile: tl.tensor, tile: tl.tensor, end: tl.tensor, DIM: tl.constexpr, WINDOW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Folds one tile, written up to position `end`. `kv_tile` is page * KV heads + KV head."""
    WIDTH: tl.constexpr = queries.shape[1]
    written = end - tile * PAGE
    own_keys = from_fp8(_load_tile(keys, kv_tile, written, DIM, WIDTH), scales, kv_tile, written, 0)
    row_max, sums, acc = _fold_tile(
        row_max, sums, acc, _scores(queries, own_keys),
        from_fp8(_load_tile(values, kv_tile, written, DIM, WIDTH), scales, kv_tile, written, 1),
        _visibility(positions, tile, WINDOW), DIM,
    )  # fmt: skip
    return row_max, sums, acc


@triton.jit
def merge_states(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor,
    next_max: tl.tensor, next_sum: tl.tensor, next_acc: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    new_max = tl.maximum(row_max, next_max)
    old, new = tl.exp2(row_max - new_max), tl.exp2(next_max - new_max)
    row_sum = tl.fma(row_sum, old, next_sum * new)
    return new_max, row_sum, tl.fma(acc, old[:, None], next_acc * new[:, None])


@triton.jit
def merge_sinks(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor, sinks: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`sinks` points to each row's. One is the state of a single key whose value is 0."""
    sink = tl.load(sinks).to(tl.float32) * LOG2_E
    new_max = tl.maximum(row_max, sink)
    old = tl.exp2(row_max - new_max)
    return new_max, tl.fma(row_sum, old, tl.exp2(sink - new_max)), acc * old[:, None]


@triton.jit
def fold_full_tiles(
    queries: tl.tensor, positions: tl.tensor,
    keys: tl.tensor_descriptor, values: tl.tensor_descriptor, scales: tl.tensor,
    block_table: tl.tensor, first: tl.tensor, stop: tl.tensor, kv_head: tl.tensor,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Folds tiles `first` to `stop - 1`, which are full and need no causal mask.

    Returns the merged state of the chunks before tile `stop`'s, and then that chunk's open state.
    """
    ROWS: tl.constexpr = queries.shape[0]
    row_max, row_sum, acc = empty_state(ROWS, queries.shape[1])
    chunk_max, chunk_sums, chunk_acc = open_chunk(ROWS, queries.shape[1])
    page = tl.load(block_table + first, first < stop)  # One tile early, so that TMA can run ahead.
    for tile in range(first, stop):
        kv_tile = page * KV_HEADS + kv_head
        row = kv_tile * PAGE
        page = tl.load(block_table + tile + 1, tile + 1 < stop)
        # A finished chunk is merged here, and only its max is reset. Merging at the loop's end, or
        # zeroing the accumulator, would make ptxas wait after every tensor-core instruction.
        if tile == tile // CHUNK_PAGES * CHUNK_PAGES:
            row_max, row_sum, acc = merge_states(
                row_max, row_sum, acc, chunk_max, add_partial_sums(chunk_sums), chunk_acc
            )
            chunk_max = tl.full((ROWS,), NO_SCORE, tl.float32)
        chunk_max, chunk_sums, chunk_acc = _fold_tile(
            chunk_max, chunk_sums, chunk_acc,
            _scores(queries, from_fp8(keys.load([row, 0]), scales, kv_tile, PAGE, 0)),
            from_fp8(values.load([row, 0]), scales, kv_tile, PAGE, 1),
            None if WINDOW is None else _visibility(positions, tile, WINDOW), DIM,
        )  # fmt: skip
    if stop % CHUNK_PAGES == 0:
        row_max, row_sum, acc = merge_states(
            row_max, row_sum, acc, chunk_max, add_partial_sums(chunk_sums), chunk_acc
        )
        chunk_max = tl.full((ROWS,), NO_SCORE, tl.float32)
    return row_max, row_sum, acc, chunk_max, chunk_sums, chunk_acc
