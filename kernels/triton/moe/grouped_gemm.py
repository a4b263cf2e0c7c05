"""Grouped GEMM for MoE: each assignment (a token and one of its experts) has that expert's weight.

Like our GEMM it has no split-K, so an assignment's bits depend neither on its tile nor on its place
there. The launch depends on the number of assignments alone, so a CUDA graph serves any routing.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels.layout import Activation
from rollout.kernels.triton.activation import gated, relu2
from rollout.kernels.triton.gemm.matmul import add_product
from rollout.kernels.triton.gemm.tiling import Card, choose_grouped_tiling
from rollout.kernels.triton.launch import await_inputs, launch


@triton.jit
def tile_of(
    tile: tl.tensor, bounds: tl.tensor, EXPERTS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row tile's expert, and its (start, end) in `order`: (0, 0) past the last tile."""
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    starts = tl.load(bounds + 2 * expert, expert < EXPERTS, 0)
    ends = tl.load(bounds + 2 * expert + 1, expert < EXPERTS, 0)
    tiles = tl.cdiv(ends - starts, ROWS)
    nth = tile - (tl.cumsum(tiles) - tiles)
    owns = (nth >= 0) & (nth < tiles)
    return (
        tl.sum(tl.where(owns, expert, 0)),
        tl.sum(tl.where(owns, starts + nth * ROWS, 0)),
        tl.sum(tl.where(owns, ends, 0)),
    )


@triton.jit
def _grouped_matmul(
    x: tl.tensor, weight: tl.tensor_descriptor, order: tl.tensor, bounds: tl.tensor, out: tl.tensor,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, REPEATS: tl.constexpr,
    ROWS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Fills row `assignment` of `out`, WIDTH wide, from row `assignment // REPEATS` of `x`."""
    await_inputs()
    COLUMNS: tl.constexpr = weight.block_shape[0]
    STEP: tl.constexpr = weight.block_shape[1]
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    SWAPPED: tl.constexpr = ROWS < 64 and weight.dtype != tl.float32
    expert, start, end = tile_of(tl.program_id(0) // ACROSS, bounds, EXPERTS, ROWS)
    if start < end:
        listed, first_column = start + tl.arange(0, ROWS), tl.program_id(0) % ACROSS * COLUMNS
        assignment = tl.load(order + tl.minimum(listed, end - 1)).to(tl.int64)
        rows = x + (assignment // REPEATS * DEPTH)[:, None]
        weight_row = expert * (2 * WIDTH if GATED else WIDTH) + first_column
        acc = tl.zeros((COLUMNS, ROWS) if SWAPPED else (ROWS, COLUMNS), tl.float32)
        ups = acc
        for at in range(0, DEPTH, STEP):
            within = (at + tl.arange(0, STEP))[None, :]
            left = tl.load(rows + within, (listed < end)[:, None] & (within < DEPTH), 0.0)
            acc = add_product(acc, left, weight.load([weight_row, at]), SWAPPED)
            if GATED:
                ups = add_product(ups, left, weight.load([weight_row + WIDTH, at]), SWAPPED)
        if GATED:
            acc = gated(acc.to(weight.dtype), ups.to(weight.dtype), ACTIVATION == "geglu")
        elif ACTIVATION == "relu2":
            acc = relu2(acc.to(weight.dtype))
        column = (first_column + tl.arange(0, COLUMNS))[None, :]
        mask = (listed < end)[:, None] & (column < WIDTH)
        tl.store(out + assignment[:, None] * WIDTH + column, acc.T if SWAPPED else acc, mask)


def most_tiles(assignments: int, experts: int, rows: int) -> int:
    """How many row tiles any routing can need."""
    return min(assignments, (assignments + experts * (rows - 1)) // rows)


def grouped_gemm(
    card: Card,
    x: Tensor,
    weight: Tensor,
    order: tuple[Tensor, Tensor],
    out: Tensor,
    activation: Activation | None = None,
) -> Tensor:
    """`order` is from `sort_by_expert`. Any activation is fused in."""
    (assignments, width), experts = out.shape, len(weight)
    is_gated = weight.shape[1] != width
    tiling = choose_grouped_tiling(assignments / experts, is_gated, x.itemsize, card)
    programs = most_tiles(assignments, experts, tiling.rows) * triton.cdiv(width, tiling.columns)
    tiles = TensorDescriptor.from_tensor(weight.flatten(0, 1), [tiling.columns, tiling.depth])
    launch(
        _grouped_matmul, (programs,),
        x, tiles, *order, out, experts, width, x.shape[1], assignments // len(x),
        tiling.rows, is_gated, activation, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out
