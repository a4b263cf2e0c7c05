"""Gates. The engine fuses SwiGLU and GeGLU into the GEMM's epilogue, and the trainer does not."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import layout
from rollout.kernels.triton.launch import await_inputs, launch
from rollout.kernels.triton.quantise import attach_fp8, store_row_fp8

_PAIRS = tl.constexpr(1024)
_LINEAR, _CUBIC = tl.constexpr(layout.GELU_LINEAR), tl.constexpr(layout.GELU_CUBIC)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    gate = gate.to(tl.float32)
    inner = gate * (gate * gate * _CUBIC + _LINEAR) if GELU else gate
    return gate / (tl.exp(-inner) + 1) * up.to(tl.float32)


@triton.jit
def relu2(x: tl.tensor) -> tl.tensor:
    positive = tl.where(x < 0, 0.0, x.to(tl.float32))
    return positive * positive


@triton.jit
def _squared_relu(
    x: tl.tensor, out: tl.tensor, codes: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr
) -> None:
    await_inputs()
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * _PAIRS
    column = first + tl.arange(0, _PAIRS)
    result = relu2(tl.load(x + row * WIDTH + column, column < WIDTH)).to(out.dtype.element_ty)
    tl.store(out + row * WIDTH + column, result, column < WIDTH)
    if codes is not None:
        store_row_fp8(codes, scales, result, row, first, WIDTH)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (tl.exp(-x) + 1)


@triton.jit
def _soft_cap(logits: tl.tensor, WIDTH: tl.constexpr, CAP: tl.constexpr) -> None:
    await_inputs()
    column = tl.program_id(1) * _PAIRS + tl.arange(0, _PAIRS)
    at = logits + tl.program_id(0).to(tl.int64) * WIDTH + column
    tl.store(at, (sigmoid(tl.load(at, column < WIDTH) * (2 / CAP)) * 2 - 1) * CAP, column < WIDTH)


@triton.jit
def _sigmoid_gate(
    x: tl.tensor, gates: tl.tensor, added: tl.tensor, out: tl.tensor,
    codes: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr, GATES_STRIDE: tl.constexpr, ONE_GATE: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _PAIRS + tl.arange(0, _PAIRS)
    at, live, gates = row * WIDTH + column, column < WIDTH, gates + row * GATES_STRIDE
    gate = tl.load(gates) if ONE_GATE else tl.load(gates + column, live, 0.0)
    product = tl.load(x + at, live).to(tl.float32) * sigmoid(gate.to(tl.float32))
    if added is not None:
        product += tl.load(added + at, live).to(tl.float32)
    tl.store(out + at, product, live)
    if codes is not None:
        first = tl.program_id(1) * _PAIRS
        store_row_fp8(codes, scales, product.to(out.dtype.element_ty), row, first, WIDTH)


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
def _gate_for_fp8(
    both: tl.tensor, out: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    WIDTH: tl.constexpr, GELU: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    at, live, both_at, both_live = _offsets(WIDTH)
    gates, ups = tl.load(both + both_at, both_live).reshape(_PAIRS, 2).split()
    inner = gated(gates, ups, GELU).to(out.dtype.element_ty)
    tl.store(out + at, inner, live)
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * _PAIRS
    store_row_fp8(codes, scales, inner, row, first, WIDTH)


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
    share = sigmoid(inner)
    scaled = tl.load(gradient + at, live).to(tl.float32) * share
    result = tl.interleave(scaled * ups * (1 + growth * (1 - share)), scaled * gates)
    tl.store(out + both_at, result, both_live)


def sigmoid_gate(
    x: Tensor, gates: Tensor, added: Tensor | None = None, *, feeds_fp8: bool = False
) -> Tensor:
    (rows, width), out = x.shape, torch.empty_like(x)
    grid, shape = (rows, triton.cdiv(width, _PAIRS.value)), (gates.stride(0), gates.shape[1] == 1)
    copy = attach_fp8(out, feeds_fp8 and added is None)  # A sum goes to the residual stream.
    launch(_sigmoid_gate, grid, x, gates, added, out, *copy, width, *shape, num_warps=4)
    return out


def squared_relu(x: Tensor, *, feeds_fp8: bool = False) -> Tensor:
    (rows, width), out = x.shape, torch.empty_like(x)
    grid = rows, triton.cdiv(width, _PAIRS.value)
    launch(_squared_relu, grid, x, out, *attach_fp8(out, feeds_fp8), width, num_warps=4)
    return out


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    rows, width = logits.shape
    launch(_soft_cap, (rows, triton.cdiv(width, _PAIRS.value)), logits, width, cap, num_warps=4)
    return logits


def gate(both: Tensor, gelu: bool = False) -> Tensor:
    rows, pairs = len(both), both.shape[1] // 2
    out = both.new_empty(rows, pairs)
    launch(_gate, (rows, triton.cdiv(pairs, _PAIRS.value)), both, out, pairs, gelu, num_warps=4)
    return out


def gate_for_fp8(both: Tensor, gelu: bool) -> Tensor:
    """A block of the result spans 256 of `both`'s columns, which is more than a GEMM's tile."""
    rows, pairs = len(both), both.shape[1] // 2
    out, grid = both.new_empty(rows, pairs), (rows, triton.cdiv(pairs, _PAIRS.value))
    launch(_gate_for_fp8, grid, both, out, *attach_fp8(out, True), pairs, gelu, num_warps=4)
    return out


def gate_gradient(both: Tensor, gradient: Tensor, gelu: bool = False) -> Tensor:
    (rows, pairs), out = gradient.shape, torch.empty_like(both)
    grid = (rows, triton.cdiv(pairs, _PAIRS.value))
    launch(_gate_gradient, grid, both, gradient, out, pairs, gelu, num_warps=4)
    return out
