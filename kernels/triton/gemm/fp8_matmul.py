"""The GEMM for FP8 weights. Each block of 128 in depth is one tensor-core product from zero, and is
scaled and added in float32, in ascending order.

The left operand of a product always has at least 64 rows. With fewer, Triton would use the older
`mma` instruction, whose FP8 sums differ from `wgmma`'s.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels.fp8 import Fp8Rows, Fp8Weight
from rollout.kernels.triton.gemm.matmul import store_tile, tile_origin
from rollout.kernels.triton.gemm.tiling import Card, choose_fp8_tiling
from rollout.kernels.triton.launch import await_inputs, launch, prefetch
from rollout.kernels.triton.quantise import BLOCK

_PREFETCHED_LINES = tl.constexpr(256)


@triton.jit
def empty_total(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """A tile with few rows is computed transposed."""
    return tl.zeros((COLUMNS, ROWS) if ROWS < 64 else (ROWS, COLUMNS), tl.float32)


@triton.jit
def block_scales(
    x_scales: tl.tensor, weight_scales: tl.tensor, block: tl.tensor, columns_left: tl.tensor,
    COLUMNS: tl.constexpr, BLOCKS: tl.constexpr, BAND: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Those of a tile's rows, of its even columns and of its odd ones. Within a band the last two
    are scalars, so a thread makes four products of scales rather than one for each sum."""
    if COLUMNS > BAND:
        column = tl.arange(0, COLUMNS)
        even = tl.load(weight_scales + column * BLOCKS + block, column < columns_left, 0.0)
        odd = even
    else:
        even, odd = tl.load(weight_scales + block), tl.load(weight_scales + BLOCKS + block)
    return tl.load(x_scales + block), even, odd


@triton.jit
def add_block(total: tl.tensor, left: tl.tensor, right: tl.tensor, scales: tl.tuple) -> tl.tensor:
    by_row, even, odd = scales
    by_column = tl.where(tl.arange(0, right.shape[0]) % 2 == 0, even, odd)
    if left.shape[0] < 64:
        total = tl.fma(tl.dot(right, left.T), by_column[:, None] * by_row[None, :], total)
    else:
        total = tl.fma(tl.dot(left, right.T), by_row[:, None] * by_column[None, :], total)
    return total


@triton.jit(do_not_specialize=["rows"])
def _fp8_matmul(
    x: tl.tensor_descriptor, x_scales: tl.tensor, weight: tl.tensor_descriptor,
    weight_start: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, columns: tl.tensor,
    DEPTH: tl.constexpr, BAND: tl.constexpr, STEP: tl.constexpr, SMS: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = x.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[0]
    BLOCKS: tl.constexpr = (DEPTH + BLOCK - 1) // BLOCK
    first_row, first_column = tile_origin(tl.program_id(0), rows, columns, ROWS, COLUMNS)
    line = tl.arange(0, _PREFETCHED_LINES)
    column, at = first_column + line % COLUMNS, line // COLUMNS * 128
    is_early = (tl.program_id(0) < SMS) & (column < columns) & (at < DEPTH)
    prefetch(weight_start + column.to(tl.int64) * DEPTH + at, is_early)
    weight_scales += first_column * BLOCKS
    prefetch(weight_scales + line * 8, line * 8 < 2 * BLOCKS)  # Two rows, by sectors of 32 bytes.
    await_inputs()
    x_scales += tl.minimum(first_row + tl.arange(0, ROWS), rows - 1) * BLOCKS
    total = empty_total(ROWS, COLUMNS)
    # A step has several blocks, which share its barriers. Its scales are loaded a step ahead.
    held = columns - first_column
    ahead: tl.tuple = ()
    for nth in tl.static_range(STEP):
        block = tl.minimum(nth, BLOCKS - 1)
        ahead += (block_scales(x_scales, weight_scales, block, held, COLUMNS, BLOCKS, BAND),)
    for first in range(0, BLOCKS, STEP):
        scales, ahead = ahead, ()
        tiles: tl.tuple = ()
        for nth in tl.static_range(STEP):
            block, start = tl.minimum(first + STEP + nth, BLOCKS - 1), (first + nth) * BLOCK
            ahead += (block_scales(x_scales, weight_scales, block, held, COLUMNS, BLOCKS, BAND),)
            tiles += ((x.load([first_row, start]), weight.load([first_column, start])),)
        for nth in tl.static_range(STEP):  # A block past the depth is all zeros.
            total = add_block(total, tiles[nth][0], tiles[nth][1], scales[nth])
    result = total.T if ROWS < 64 else total
    store_tile(result, bias, out, first_row, first_column, rows, columns, None, False)


def fp8_matmul(
    card: Card, x: Fp8Rows, weight: Fp8Weight, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    rows, (columns, depth) = len(x.codes), weight.shape
    out = x.codes.new_empty(rows, columns, dtype=dtype)
    is_hopper = cuda_capability_geq(9) and not cuda_capability_geq(10)
    tiling = choose_fp8_tiling(
        rows, columns, card, can_specialise=is_hopper and weight.band >= BLOCK.value
    )
    if tiling.persistent:  # Gluon is still experimental, so nothing else depends on its import.
        from rollout.kernels.triton.gemm.fp8_specialised import specialised_fp8_matmul

        specialised_fp8_matmul(card, tiling, x, weight, bias, out)
        return out
    launch(
        _fp8_matmul, (tiling.tiles(rows, columns),),
        TensorDescriptor.from_tensor(x.codes, [tiling.rows, BLOCK.value]), x.scales,
        TensorDescriptor.from_tensor(weight.codes, [tiling.columns, BLOCK.value]),
        weight.codes, weight.scales, bias, out, rows, columns,
        depth, weight.band, tiling.depth // BLOCK.value, card.processors,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out
