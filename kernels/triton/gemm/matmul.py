"""Batch-invariant GEMM: one float32 accumulator (`acc`) over ascending K (`depth`), loaded by TMA.

There is no split-K: it adds partial sums, and the number of splits follows the batch size, so a
row's bits would too. Without it the tensor cores give the same bits for any tiling, and with the
operands swapped.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels.triton.activation import gated
from rollout.kernels.triton.gemm.tiling import Card, choose_tiling
from rollout.kernels.triton.launch import await_inputs, launch, prefetch

_PREFETCHED_LINES = tl.constexpr(256)  # Cache lines of 128 bytes, by each first-wave program.
_GELU = tl.constexpr(2)  # GATED is 0 for no gate, 1 for SiLU, or this.


@triton.jit
def tile_origin(
    tile: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BAND: tl.constexpr = 8,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Grouped launch order: BAND row tiles run side by side, and share a weight tile in L2."""
    band_tiles = BAND * tl.cdiv(columns, COLUMNS)
    band_start = tile // band_tiles * BAND
    band_height = tl.minimum(tl.cdiv(rows, ROWS) - band_start, BAND)
    within = tile % band_tiles
    # A tile that hangs over the edge loads slowly, so the last one overlaps its neighbour instead.
    first_row = tl.minimum((band_start + within % band_height) * ROWS, tl.maximum(rows - ROWS, 0))
    return first_row, within // band_height * COLUMNS


@triton.jit
def add_product(
    acc: tl.tensor, left: tl.tensor, right: tl.tensor, SWAPPED: tl.constexpr
) -> tl.tensor:
    if SWAPPED:
        acc = tl.dot(right, left.T, acc)
    else:
        acc = tl.dot(left, right.T, acc, input_precision="ieee")
    return acc


@triton.jit
def _product(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor,
    first_row: tl.tensor, first_column: tl.tensor, depth: tl.tensor,
) -> tl.tensor:  # fmt: skip
    ROWS: tl.constexpr = x.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[0]
    # Hopper's wgmma needs 64 rows on the left, so a tile with fewer is computed transposed.
    SWAPPED: tl.constexpr = ROWS < 64 and x.dtype != tl.float32
    acc = tl.zeros((COLUMNS, ROWS) if SWAPPED else (ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(depth, x.block_shape[1])):
        left = x.load([first_row, step * x.block_shape[1]])
        right = weight.load([first_column, step * x.block_shape[1]])
        acc = add_product(acc, left, right, SWAPPED)
    return acc.T if SWAPPED else acc


@triton.jit
def _epilogue(
    acc: tl.tensor, bias: tl.tensor, first_column: tl.tensor, columns: tl.tensor,
    DTYPE: tl.constexpr, GATED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if bias is not None:
        column = first_column + tl.arange(0, acc.shape[1])
        acc += tl.load(bias + column, column < columns, 0.0).to(tl.float32)[None, :]
    if GATED:
        gate, up = acc.to(DTYPE).reshape(acc.shape[0], acc.shape[1] // 2, 2).split()
        acc = gated(gate, up, GATED == _GELU)
    return acc


@triton.jit
def store_tile(
    acc: tl.tensor, bias: tl.tensor, out: tl.tensor, first_row: tl.tensor,
    first_column: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    DTYPE: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    result = _epilogue(acc, bias, first_column, columns, DTYPE, GATED)
    row = first_row + tl.arange(0, result.shape[0])
    column = (first_column // 2 if GATED else first_column) + tl.arange(0, result.shape[1])
    width = columns // 2 if GATED else columns
    at = out + row.to(tl.int64)[:, None] * width + column[None, :]
    tl.store(at, result, (row < rows)[:, None] & (column < width)[None, :])


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, depth: tl.tensor, GATED: tl.constexpr,
    weight_start: tl.tensor, SMS: tl.constexpr,
) -> None:  # fmt: skip
    """The first wave prefetches weights into L2 while the previous kernel is still finishing."""
    COLUMNS: tl.constexpr = weight.block_shape[0]
    first_row, first_column = tile_origin(
        tl.program_id(0), rows, columns, x.block_shape[0], COLUMNS
    )
    line = tl.arange(0, _PREFETCHED_LINES * (2 if x.block_shape[0] <= 32 else 1))
    column, at = first_column + line % COLUMNS, line // COLUMNS * 64
    is_early = (tl.program_id(0) < SMS) & (column < columns) & (at < depth)
    prefetch(weight_start + column.to(tl.int64) * depth + at, is_early)
    await_inputs()
    acc = _product(x, weight, first_row, first_column, depth)
    store_tile(acc, bias, out, first_row, first_column, rows, columns, x.dtype, GATED)


@triton.jit(do_not_specialize=["rows"])
def _two_part_matmul(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, bias: tl.tensor,
    narrow_weight: tl.tensor_descriptor, out: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, depth: tl.tensor, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """For a tile whose width is the sum of two powers of two."""
    await_inputs()
    ROWS: tl.constexpr = x.block_shape[0]
    WIDE: tl.constexpr = weight.block_shape[0]
    NARROW: tl.constexpr = narrow_weight.block_shape[0]
    first_row, first_column = tile_origin(tl.program_id(0), rows, columns, ROWS, WIDE + NARROW)
    wide, narrow = tl.zeros((ROWS, WIDE), tl.float32), tl.zeros((ROWS, NARROW), tl.float32)
    for step in range(tl.cdiv(depth, x.block_shape[1])):
        at = step * x.block_shape[1]
        left = x.load([first_row, at])
        right = weight.load([first_column, at])
        beyond = narrow_weight.load([first_column + WIDE, at])
        wide, narrow = tl.dot(left, right.T, wide), tl.dot(left, beyond.T, narrow)
    store_tile(wide, bias, out, first_row, first_column, rows, columns, x.dtype, GATED)
    store_tile(narrow, bias, out, first_row, first_column + WIDE, rows, columns, x.dtype, GATED)


@triton.jit(do_not_specialize=["rows"])
def _persistent_matmul(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, bias: tl.tensor,
    out: tl.tensor_descriptor, rows: tl.tensor, columns: tl.tensor, depth: tl.tensor,
    GATED: tl.constexpr, BAND: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    ROWS: tl.constexpr = x.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[0]
    HALF: tl.constexpr = out.block_shape[1]
    tiles = tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS)
    # The store counts tiles for itself, which lets the compiler run the next tile's loads ahead.
    stored = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        first_row, first_column = tile_origin(tile, rows, columns, ROWS, COLUMNS, BAND)
        acc = _product(x, weight, first_row, first_column, depth)
        stored += tl.num_programs(0)
        first_row, first_column = tile_origin(stored, rows, columns, ROWS, COLUMNS, BAND)
        result = _epilogue(acc, bias, first_column, columns, x.dtype, GATED).to(out.dtype)
        left, right = result.reshape(ROWS, 2, HALF).permute(0, 2, 1).split()
        column = first_column // 2 if GATED else first_column
        out.store([first_row, column], left)
        out.store([first_row, column + HALF], right)


@dataclass(frozen=True)
class Matmul:
    card: Card

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._into(x.new_empty(len(x), len(weight)), x, weight, bias)

    def gated_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool = False
    ) -> Tensor:
        return self._into(x.new_empty(len(x), len(weight) // 2), x, weight, bias, 1 + gelu)

    def logits(
        self, x: Tensor, weight: Tensor, out: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        out = x.new_empty(len(x), len(weight), dtype=torch.float32) if out is None else out
        return self._into(out, x, weight, bias)

    def _into(
        self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, gating: int = 0
    ) -> Tensor:
        rows, (columns, depth) = len(x), weight.shape
        tiling = choose_tiling(rows, columns, x.itemsize, out, self.card)
        tiles = tiling.tiles(rows, columns)
        wide = 1 << tiling.columns.bit_length() - 1
        inputs = (
            TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]),
            TensorDescriptor.from_tensor(weight, [wide, tiling.depth]),
            bias,
        )
        sizes = (rows, columns, depth, gating)
        options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
        if tiling.persistent:  # It stores by halves, which leaves shared memory for one more stage.
            half = tiling.columns // (4 if gating else 2)
            halves = TensorDescriptor.from_tensor(out, [tiling.rows, half])
            programs = min(tiles, self.card.processors)
            band = 16 if depth <= 4096 else 8  # A band's rows of `x` must fit in L2.
            launch(_persistent_matmul, (programs,), *inputs, halves, *sizes, band, **options)
        elif wide < tiling.columns:
            narrow = TensorDescriptor.from_tensor(weight, [tiling.columns - wide, tiling.depth])
            launch(_two_part_matmul, (tiles,), *inputs, narrow, out, *sizes, **options)
        else:
            launch(_matmul, (tiles,), *inputs, out, *sizes, weight, self.card.processors, **options)
        return out
