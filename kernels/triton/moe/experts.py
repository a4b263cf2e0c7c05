"""The MoE layer: two grouped GEMMs, and each token's weighted sum over its top_k experts."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.fp8 import Fp8Weight, Matrix
from rollout.kernels.layout import Activation, ClampedWeights, Gather
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.launch import await_inputs, launch
from rollout.kernels.triton.moe.clamped_gemm import biased_grouped_gemm
from rollout.kernels.triton.moe.fp8_experts import fp8_experts
from rollout.kernels.triton.moe.grouped_gemm import grouped_gemm
from rollout.kernels.triton.moe.routing import sort_by_expert

_COLUMNS_AT_ONCE = tl.constexpr(1024)


@triton.jit
def _combine(
    outputs: tl.tensor, weights: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TOP_K: tl.constexpr
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _COLUMNS_AT_ONCE + tl.arange(0, _COLUMNS_AT_ONCE)
    acc = tl.zeros((_COLUMNS_AT_ONCE,), tl.float32)
    for nth in tl.static_range(TOP_K):
        assignment = token * TOP_K + nth
        output = tl.load(outputs + assignment * WIDTH + column, column < WIDTH, 0.0)
        acc = tl.fma(output.to(tl.float32), tl.load(weights + assignment), acc)
    tl.store(out + token * WIDTH + column, acc, column < WIDTH)


def fused_moe(
    card: Card,
    x: Tensor,
    experts: Tensor,
    routing_weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    gather: Gather | None = None,
    activation: Activation = "swiglu",
) -> Tensor:
    (tokens, top_k), (num_experts, hidden, _) = experts.shape, down.shape
    assignments, order = tokens * top_k, sort_by_expert(experts, num_experts)
    if isinstance(gate_up, Tensor) and isinstance(down, Tensor):
        inner = x.new_empty(assignments, gate_up.shape[1] // (1 if activation == "relu2" else 2))
        inner = grouped_gemm(card, x, gate_up, order, inner, activation)
        inner = gather(inner) if gather else inner
        outputs = grouped_gemm(card, inner, down, order, x.new_empty(assignments, hidden))
    else:
        assert isinstance(gate_up, Fp8Weight)
        assert isinstance(down, Fp8Weight)
        outputs = fp8_experts(card, x, order, assignments, gate_up, down, gather, activation)
    return _combined(outputs, routing_weights)


def clamped_moe(
    card: Card,
    x: Tensor,
    experts: Tensor,
    routing_weights: Tensor,
    weights: ClampedWeights,
    gather: Gather | None = None,
) -> Tensor:
    gate_up, gate_up_bias, down, down_bias, alpha, limit = weights
    order = sort_by_expert(experts, len(down))
    inner = biased_grouped_gemm(card, x, gate_up, gate_up_bias, order, (alpha, limit))
    outputs = biased_grouped_gemm(card, gather(inner) if gather else inner, down, down_bias, order)
    return _combined(outputs, routing_weights)


def _combined(outputs: Tensor, routing_weights: Tensor) -> Tensor:
    (tokens, top_k), hidden = routing_weights.shape, outputs.shape[1]
    out, grid = (
        outputs.new_empty(tokens, hidden),
        (tokens, triton.cdiv(hidden, _COLUMNS_AT_ONCE.value)),
    )
    launch(_combine, grid, outputs, routing_weights, out, hidden, top_k, num_warps=4)
    return out
