"""Quantises weights and activations for an FP8 GEMM, as `kernels/fp8.py` defines it.

The kernel that computes activations can do it on the way, with `store_fp8`. Its output then carries
that copy, and the GEMM needs no pass of its own. Nothing may write to such a tensor again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import fp8
from rollout.kernels.fp8 import Fp8Rows
from rollout.kernels.triton.launch import await_inputs, launch

BLOCK = tl.constexpr(fp8.BLOCK)
_LEAST_MAX, _PER_CODE = tl.constexpr(fp8.LEAST_MAX), tl.constexpr(1 / fp8.LARGEST_CODE)
_COLUMNS = tl.constexpr(1024)
_COPY = "fp8_copy"

Fp8Copy = Fp8Rows | tuple[None, None]


@triton.jit
def store_fp8(
    codes: tl.tensor, scales: tl.tensor, values: tl.tensor,
    tokens: tl.tensor, first_columns: tl.tensor, is_live: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """`values` [rows, whole blocks] have the model's dtype. The other three are by row."""
    COUNT: tl.constexpr = values.shape[1] // BLOCK
    block = first_columns[:, None] // BLOCK + tl.arange(0, COUNT)[None, :]
    column = block[:, :, None] * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    live = is_live[:, None, None] & (column < WIDTH)
    blocks = tl.where(live, values.reshape(values.shape[0], COUNT, BLOCK).to(tl.float32), 0.0)
    scale = tl.maximum(tl.max(tl.abs(blocks), 2), _LEAST_MAX) * _PER_CODE
    rounded = (blocks * tl.div_rn(1.0, scale)[:, :, None]).to(tl.float8e4nv)
    tl.store(codes + tokens[:, None, None] * WIDTH + column, rounded, live)
    at = scales + tokens[:, None] * ((WIDTH + BLOCK - 1) // BLOCK) + block
    tl.store(at, scale, is_live[:, None] & (block * BLOCK < WIDTH))


@triton.jit
def store_row_fp8(
    codes: tl.tensor, scales: tl.tensor, values: tl.tensor,
    token: tl.tensor, first_column: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    one = tl.zeros((1,), tl.int32)
    row = values.reshape(1, values.numel)
    store_fp8(codes, scales, row, one + token, one + first_column, one == 0, WIDTH)


@triton.jit
def _quantise(x: tl.tensor, codes: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr) -> None:
    await_inputs()
    token, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * _COLUMNS
    column = first + tl.arange(0, _COLUMNS)
    values = tl.load(x + token * WIDTH + column, column < WIDTH)
    store_row_fp8(codes, scales, values, token, first, WIDTH)


@triton.jit(do_not_specialize=["rows"])
def _quantise_weight(
    weight: tl.tensor, codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    at, live = row[:, None] * WIDTH + column, (row < rows)[:, None] & (column < WIDTH)
    block = tl.load(weight + at, live, 0.0).to(tl.float32)
    largest = tl.max(tl.abs(block)).to(tl.bfloat16).to(tl.float32)
    scale = tl.maximum(largest, _LEAST_MAX) * _PER_CODE
    tl.store(codes + at, (block * tl.div_rn(1.0, scale)).to(tl.float8e4nv), live)
    tl.store(scales + row * tl.num_programs(1) + tl.program_id(1), scale, row < rows)


def empty_fp8(tokens: int, width: int, device: torch.device) -> Fp8Rows:
    codes = torch.empty(tokens, width, dtype=fp8.E4M3, device=device)
    return Fp8Rows(codes, codes.new_empty(tokens, fp8.blocks_in(width), dtype=torch.float32))


def attach_fp8(out: Tensor, is_wanted: bool) -> Fp8Copy:
    """The copy for `out`'s kernel to fill."""
    if not is_wanted:
        return None, None
    setattr(out, _COPY, copy := empty_fp8(len(out), out.shape[1:].numel(), out.device))
    return copy


def quantised(x: Tensor) -> Fp8Rows:
    copy: Fp8Rows | None = getattr(x, _COPY, None)
    if copy is None:
        tokens, width = x.shape
        copy, grid = empty_fp8(tokens, width, x.device), triton.cdiv(width, _COLUMNS.value)
        launch(_quantise, (tokens, grid), x.contiguous(), *copy, width, num_warps=4)
    return copy


def quantise_weight(rows: Tensor) -> Fp8Rows:
    (count, width), out = rows.shape, empty_fp8(len(rows), rows.shape[1], rows.device)
    grid = fp8.blocks_in(count), fp8.blocks_in(width)
    launch(_quantise_weight, grid, rows.contiguous(), *out, count, width, num_warps=8)
    return out
