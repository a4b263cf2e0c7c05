"""SwiGLU and GeGLU: fused into the GEMM's epilogue, and as kernels of their own for training."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import layout
from rollout.kernels.triton.launch import await_inputs, launch

_PAIRS = tl.constexpr(1024)
_LINEAR, _CUBIC = tl.constexpr(layout.GELU_LINEAR), tl.constexpr(layout.GELU_CUBIC)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    gate = gate.to(tl.float32)
    inner = gate * (gate * gate * _CUBIC + _LINEAR) if GELU else gate
    return gate / (tl.exp(-inner) + 1) * up.to(tl.float32)


@triton.jit
def _offsets(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Where a program's pairs lie among the results and among the operands, with their masks."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    one, two = block * _PAIRS + tl.arange(0, _PAIRS), block * 2 * _PAIRS + tl.arange(0, 2 * _PAIRS)
    return row * pairs + one, one < pairs, row * pairs * 2 + two, two < pairs * 2


@triton.jit
def _gate(both: tl.tensor, out: tl.tensor, pairs: tl.tensor, GELU: tl.constexpr) -> None:
    await_inputs()
    at, live, both_at, both_live = _offsets(pairs)
    gates, ups = tl.load(both + both_at, both_live).reshape(_PAIRS, 2).split()
    tl.store(out + at, gated(gates, ups, GELU), live)


@triton.jit
def _gate_gradient(
    both: tl.tensor, gradient: tl.tensor, out: tl.tensor, pairs: tl.tensor, GELU: tl.constexpr
) -> None:
    await_inputs()
    at, live, both_at, both_live = _offsets(pairs)
    gates, ups = tl.load(both + both_at, both_live).to(tl.float32).reshape(_PAIRS, 2).split()
    inner, growth = gates, gates
    if GELU:
        cubic = gates * gates * _CUBIC
        inner, growth = gates * (cubic + _LINEAR), gates * (3 * cubic + _LINEAR)
    sigmoid = 1 / (tl.exp(-inner) + 1)
    scaled = tl.load(gradient + at, live).to(tl.float32) * sigmoid
    result = tl.interleave(scaled * ups * (1 + growth * (1 - sigmoid)), scaled * gates)
    tl.store(out + both_at, result, both_live)


def gate(both: Tensor, gelu: bool = False) -> Tensor:
    rows, pairs = len(both), both.shape[1] // 2
    out = both.new_empty(rows, pairs)
    launch(_gate, (rows, triton.cdiv(pairs, _PAIRS.value)), both, out, pairs, gelu, num_warps=4)
    return out


def gate_gradient(both: Tensor, gradient: Tensor, gelu: bool = False) -> Tensor:
    (rows, pairs), out = gradient.shape, torch.empty_like(both)
    grid = (rows, triton.cdiv(pairs, _PAIRS.value))
    launch(_gate_gradient, grid, both, gradient, out, pairs, gelu, num_warps=4)
    return out
