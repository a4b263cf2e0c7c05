"""The grouped GEMM of gpt-oss's experts: outputs as columns, a bias, and a clamped SwiGLU.

Its tiles and their order of summation are those of `grouped_gemm.py`.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels.triton.activation import sigmoid
from rollout.kernels.triton.gemm.matmul import add_product
from rollout.kernels.triton.gemm.tiling import Card, choose_grouped_tiling
from rollout.kernels.triton.launch import await_inputs, launch
from rollout.kernels.triton.moe.grouped_gemm import most_tiles, tile_of

_KEEPS_NAN = tl.constexpr(tl.PropagateNan.ALL)


@triton.jit
def _clamped_swiglu(both: tl.tensor, ALPHA: tl.constexpr, LIMIT: tl.constexpr) -> tl.tensor:
    both = tl.minimum(both.to(tl.float32), LIMIT, _KEEPS_NAN)
    gate, up = both.reshape(both.shape[0], both.shape[1] // 2, 2).split()
    return gate * sigmoid(gate * ALPHA) * (tl.maximum(up, -LIMIT, _KEEPS_NAN) + 1)


@triton.jit
def _biased_grouped_matmul(
    x: tl.tensor, weight: tl.tensor_descriptor, bias: tl.tensor,
    order: tl.tensor, bounds: tl.tensor, out: tl.tensor,
    EXPERTS: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, REPEATS: tl.constexpr,
    ROWS: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
) -> None:  # fmt: skip
    """Fills row `assignment` of `out` from row `assignment // REPEATS` of `x`."""
    await_inputs()
    STEP: tl.constexpr = weight.block_shape[1]
    COLUMNS: tl.constexpr = weight.block_shape[2]
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    SWAPPED: tl.constexpr = ROWS < 64 and weight.dtype != tl.float32
    PER_OUTPUT: tl.constexpr = 1 if LIMIT is None else 2
    expert, start, end = tile_of(tl.program_id(0) // ACROSS, bounds, EXPERTS, ROWS)
    if start < end:
        listed, first_column = start + tl.arange(0, ROWS), tl.program_id(0) % ACROSS * COLUMNS
        assignment = tl.load(order + tl.minimum(listed, end - 1)).to(tl.int64)
        rows = x + (assignment // REPEATS * DEPTH)[:, None]
        acc = tl.zeros((COLUMNS, ROWS) if SWAPPED else (ROWS, COLUMNS), tl.float32)
        for at in range(0, DEPTH, STEP):
            within = (at + tl.arange(0, STEP))[None, :]
            left = tl.load(rows + within, (listed < end)[:, None] & (within < DEPTH), 0.0)
            right = weight.load([expert, at, first_column]).reshape(STEP, COLUMNS)
            acc = add_product(acc, left, right.T, SWAPPED)
        column = (first_column + tl.arange(0, COLUMNS))[None, :]
        result = acc.T if SWAPPED else acc
        result += tl.load(bias + expert * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
        if LIMIT is not None:
            result = _clamped_swiglu(result.to(weight.dtype), ALPHA, LIMIT)
        output = (first_column // PER_OUTPUT + tl.arange(0, COLUMNS // PER_OUTPUT))[None, :]
        mask = (listed < end)[:, None] & (output < WIDTH // PER_OUTPUT)
        tl.store(out + assignment[:, None] * (WIDTH // PER_OUTPUT) + output, result, mask)


def biased_grouped_gemm(
    card: Card,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    order: tuple[Tensor, Tensor],
    clamp: tuple[float, float] | None = None,  # The (alpha, limit) of a SwiGLU to fuse in.
) -> Tensor:
    """`order` is from `sort_by_expert`."""
    (experts, depth, width), assignments = weight.shape, len(order[0])
    tiling = choose_grouped_tiling(assignments / experts, clamp is not None, x.itemsize, card)
    columns = tiling.columns * (2 if clamp else 1)
    out = x.new_empty(assignments, width // 2 if clamp else width)
    launch(
        _biased_grouped_matmul,
        (most_tiles(assignments, experts, tiling.rows) * triton.cdiv(width, columns),),
        x, TensorDescriptor.from_tensor(weight, [1, tiling.depth, columns]), bias, *order, out,
        experts, depth, width, assignments // len(x), tiling.rows, *(clamp or (None, None)),
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return out
