"""Matrix products with one float32 accumulator, ascending depth and no split.

Under that rule the tensor cores give the same bits for any tiling.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels.triton.activation import swiglu
from rollout.kernels.triton.launch import await_inputs, launch
from rollout.kernels.triton.tiling import Card, choose_tiling

_BAND = tl.constexpr(16)  # Row tiles that run side by side, so that a weight tile stays in L2.


@triton.jit
def _tile(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, depth: tl.tensor, tile: tl.tensor,
    GATED: tl.constexpr,
) -> None:  # fmt: skip
    ROWS: tl.constexpr = x.block_shape[0]
    COLUMNS: tl.constexpr = weight.block_shape[0]
    band_tiles = _BAND * tl.cdiv(columns, COLUMNS)
    band_start = tile // band_tiles * _BAND
    band_height = tl.minimum(tl.cdiv(rows, ROWS) - band_start, _BAND)
    first_row = (band_start + tile % band_tiles % band_height) * ROWS
    first_column = tile % band_tiles // band_height * COLUMNS

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(depth, x.block_shape[1])):
        left = x.load([first_row, step * x.block_shape[1]])
        right = weight.load([first_column, step * x.block_shape[1]])
        total = tl.dot(left, right.T, total, input_precision="ieee")

    row = first_row + tl.arange(0, ROWS)
    column = first_column + tl.arange(0, COLUMNS)
    width = columns
    if bias is not None:
        total += tl.load(bias + column, column < columns, 0.0).to(tl.float32)[None, :]
    if GATED:
        gate, up = total.to(x.dtype).reshape(ROWS, COLUMNS // 2, 2).split()
        total = swiglu(gate, up)
        column = first_column // 2 + tl.arange(0, COLUMNS // 2)
        width = columns // 2
    at = out + row.to(tl.int64)[:, None] * width + column[None, :]
    tl.store(at, total, (row < rows)[:, None] & (column < width)[None, :])


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x: tl.tensor_descriptor, weight: tl.tensor_descriptor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, depth: tl.tensor,
    GATED: tl.constexpr, PERSISTENT: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    if PERSISTENT:
        tiles = tl.cdiv(rows, x.block_shape[0]) * tl.cdiv(columns, weight.block_shape[0])
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _tile(x, weight, bias, out, rows, columns, depth, tile, GATED)
    else:
        _tile(x, weight, bias, out, rows, columns, depth, tl.program_id(0), GATED)


@dataclass(frozen=True)
class Matmul:
    card: Card

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._into(x.new_empty(len(x), len(weight)), x, weight, bias)

    def gated_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._into(x.new_empty(len(x), len(weight) // 2), x, weight, bias)

    def logits(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._into(x.new_empty(len(x), len(weight), dtype=torch.float32), x, weight, None)

    def _into(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Fills `out`, through the gate if it is half as wide as the product."""
        rows, (columns, depth) = len(x), weight.shape
        tiling = choose_tiling(rows, columns, x.itemsize, out.itemsize, self.card)
        tiles = tiling.tiles(rows, columns)
        gated = out.shape[1] != columns
        launch(
            _matmul, (min(tiles, self.card.processors) if tiling.persistent else tiles,),
            TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]),
            TensorDescriptor.from_tensor(weight, [tiling.columns, tiling.depth]),
            bias, out, rows, columns, depth, gated, tiling.persistent,
            num_warps=tiling.warps, num_stages=tiling.stages,
        )  # fmt: skip
        return out
