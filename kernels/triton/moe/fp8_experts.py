"""The experts' two grouped GEMMs with FP8 weights, and the activation between them."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from rollout.kernels.fp8 import Fp8Rows, Fp8Weight
from rollout.kernels.layout import Activation, Gather
from rollout.kernels.triton.activation import gated, squared_relu
from rollout.kernels.triton.gemm.fp8_matmul import add_block, block_scales, empty_total
from rollout.kernels.triton.gemm.tiling import Card, choose_grouped_fp8_tiling
from rollout.kernels.triton.launch import await_inputs, launch
from rollout.kernels.triton.moe.grouped_gemm import most_tiles, tile_of
from rollout.kernels.triton.quantise import BLOCK, empty_fp8, quantised, store_row_fp8

_PAIRS = tl.constexpr(1024)


@triton.jit
def _grouped_fp8_matmul(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor_descriptor, weight_scales: tl.tensor,
    order: tl.tensor, bounds: tl.tensor, out: tl.tensor,
    EXPERTS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr, REPEATS: tl.constexpr,
    ROWS: tl.constexpr, BAND: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Fills row `assignment` of `out` from row `assignment // REPEATS` of `x`."""
    await_inputs()
    COLUMNS: tl.constexpr = weight.block_shape[0]
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    BLOCKS: tl.constexpr = (DEPTH + BLOCK - 1) // BLOCK
    expert, start, end = tile_of(tl.program_id(0) // ACROSS, bounds, EXPERTS, ROWS)
    if start < end:
        listed, first_column = start + tl.arange(0, ROWS), tl.program_id(0) % ACROSS * COLUMNS
        assignment = tl.load(order + tl.minimum(listed, end - 1)).to(tl.int64)
        token, weight_row = assignment // REPEATS, expert * WIDTH + first_column
        total = empty_total(ROWS, COLUMNS)
        for block in tl.range(BLOCKS, num_stages=STAGES):
            within = (tl.arange(0, BLOCK) + block * BLOCK)[None, :]
            live = (listed < end)[:, None] & (within < DEPTH)
            left = tl.load(x + token[:, None] * DEPTH + within, live, 0.0)
            right = weight.load([weight_row, block * BLOCK])
            scales = block_scales(
                x_scales + token * BLOCKS, weight_scales + weight_row * BLOCKS, block,
                WIDTH - first_column, COLUMNS, BLOCKS, BAND,
            )  # fmt: skip
            total = add_block(total, left, right, scales)
        column = (first_column + tl.arange(0, COLUMNS))[None, :]
        mask = (listed < end)[:, None] & (column < WIDTH)
        tl.store(out + assignment[:, None] * WIDTH + column, total.T if ROWS < 64 else total, mask)


@triton.jit
def _gate_halves(
    both: tl.tensor,
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
) -> None:
    """Writes either `out` or its FP8 form."""
    await_inputs()
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * _PAIRS
    column = first + tl.arange(0, _PAIRS)
    gates, live = both + row * (2 * WIDTH) + column, column < WIDTH
    inner = gated(tl.load(gates, live), tl.load(gates + WIDTH, live), GELU)
    if out is None:
        store_row_fp8(codes, scales, inner.to(both.dtype.element_ty), row, first, WIDTH)
    else:
        tl.store(out + row * WIDTH + column, inner, live)


def fp8_experts(
    card: Card,
    x: Tensor,
    order: tuple[Tensor, Tensor],
    assignments: int,
    gate_up: Fp8Weight,
    down: Fp8Weight,
    gather: Gather | None,
    activation: Activation,
) -> Tensor:
    """Each assignment's output. `order` is from `sort_by_expert`."""
    both = _grouped(card, quantised(x), gate_up, order, assignments, x.dtype)
    width = both.shape[1] // 2
    grid = assignments, triton.cdiv(width, _PAIRS.value)
    gelu = activation == "geglu"
    if activation == "relu2":
        own = squared_relu(both, feeds_fp8=gather is None)
        inner = quantised(gather(own) if gather else own)
    elif gather is None:
        inner = empty_fp8(assignments, width, x.device)
        launch(_gate_halves, grid, both, None, *inner, width, gelu, num_warps=4)
    else:  # A block's columns may lie on several ranks.
        own = both.new_empty(assignments, width)
        launch(_gate_halves, grid, both, own, None, None, width, gelu, num_warps=4)
        inner = quantised(gather(own))
    return _grouped(card, inner, down, order, assignments, x.dtype)


def _grouped(
    card: Card,
    x: Fp8Rows,
    weight: Fp8Weight,
    order: tuple[Tensor, Tensor],
    assignments: int,
    dtype: torch.dtype,
) -> Tensor:
    experts, width, depth = weight.shape
    tiling = choose_grouped_fp8_tiling(assignments / experts, card)
    out = x.codes.new_empty(assignments, width, dtype=dtype)
    tiles = TensorDescriptor.from_tensor(weight.codes.flatten(0, 1), [tiling.columns, tiling.depth])
    programs = most_tiles(assignments, experts, tiling.rows) * triton.cdiv(width, tiling.columns)
    launch(
        _grouped_fp8_matmul, (programs,), *x, tiles, weight.scales, *order, out,
        experts, width, depth, assignments // len(x.codes), tiling.rows, weight.band, tiling.stages,
        num_warps=tiling.warps,
    )  # fmt: skip
    return out
