"""Fused add and RMSNorm. One program per row, so the batch cannot change the order of the sum."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import fp8
from rollout.kernels.triton.launch import await_inputs, launch
from rollout.kernels.triton.quantise import attach_fp8, store_row_fp8


@triton.jit
def load_gain(at: tl.tensor, live: tl.tensor, OFFSET: tl.constexpr) -> tl.tensor:
    gain = tl.load(at, live, 0.0).to(tl.float32)
    return gain if OFFSET == 0 else gain + OFFSET


@triton.jit
def _add_rms_norm(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, normed: tl.tensor, summed: tl.tensor,
    codes: tl.tensor, scales: tl.tensor,
    eps: tl.tensor, OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    column = tl.arange(0, BLOCK)
    live = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    gain = load_gain(weight + column, live, OFFSET)
    if STRIDE != WIDTH:
        x += tl.program_id(0).to(tl.int64) * (STRIDE - WIDTH)
    row = tl.load(x + at, live, 0.0)
    if residual is not None:
        row = (row.to(tl.float32) + tl.load(residual + at, live, 0.0).to(tl.float32)).to(row.dtype)
        tl.store(summed + at, row, live)
    wide = row.to(tl.float32)
    inverse = tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)
    tl.store(normed + at, wide * inverse * gain, live)
    if codes is not None:
        result = (wide * inverse * gain).to(row.dtype)
        store_row_fp8(codes, scales, result, tl.program_id(0).to(tl.int64), 0, WIDTH)


def add_rms_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    offset: float = 0.0,
    *,
    feeds_fp8: bool = False,
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    normed = x.new_empty(rows, width)
    summed = x if residual is None else torch.empty_like(x)
    block = triton.next_power_of_2(width)
    warps = min(max(block // 512, 1), 16)
    copy = attach_fp8(normed, feeds_fp8 and block >= fp8.BLOCK)
    arguments = (x, residual, weight, normed, summed, *copy, eps, offset, width, block, x.stride(0))
    launch(_add_rms_norm, (rows,), *arguments, num_warps=warps)
    return normed, summed
