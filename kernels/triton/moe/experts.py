"""A mixture of experts: two grouped matmuls, and the sum of each token's slots."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.layout import Gather
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.launch import await_inputs, launch
from rollout.kernels.triton.moe.grouped_gemm import grouped_product
from rollout.kernels.triton.moe.routing import list_slots

_COLUMNS_AT_ONCE = tl.constexpr(1024)


@triton.jit
def _combine(
    outputs: tl.tensor, shares: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COUNT: tl.constexpr
) -> None:
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * _COLUMNS_AT_ONCE + tl.arange(0, _COLUMNS_AT_ONCE)
    total = tl.zeros((_COLUMNS_AT_ONCE,), tl.float32)
    for nth in tl.static_range(COUNT):
        slot = token * COUNT + nth
        output = tl.load(outputs + slot * WIDTH + column, column < WIDTH, 0.0)
        total = tl.fma(output.to(tl.float32), tl.load(shares + slot), total)
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


def mix(
    card: Card,
    x: Tensor,
    experts: Tensor,
    shares: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gather: Gather | None = None,
) -> Tensor:
    (tokens, count), (every, hidden, _) = experts.shape, down.shape
    slots, listing = tokens * count, list_slots(experts, every)
    between = grouped_product(card, x, gate_up, listing, x.new_empty(slots, gate_up.shape[1] // 2))
    between = gather(between) if gather else between
    outputs = grouped_product(card, between, down, listing, x.new_empty(slots, hidden))
    out, grid = x.new_empty(tokens, hidden), (tokens, triton.cdiv(hidden, _COLUMNS_AT_ONCE.value))
    launch(_combine, grid, outputs, shares, out, hidden, count, num_warps=4)
    return out
