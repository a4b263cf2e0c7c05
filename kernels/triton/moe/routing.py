"""MoE routing: each token's top_k experts and routing weights, and a sort by expert.

Assignment `token * top_k + nth` is a token's `nth` expert.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.triton.launch import await_inputs, launch
from rollout.kernels.triton.sampling.logprobs import exact_sum
from rollout.kernels.triton.sampling.top_k import LAST_RANK, ranks_of

_BLOCK = tl.constexpr(2048)


@triton.jit(do_not_specialize_on_alignment=["experts"])
def _route(
    logits: tl.tensor, experts: tl.tensor, weights: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALISE: tl.constexpr, GIVEN: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    nth = tl.arange(0, triton.next_power_of_2(TOP_K))
    row = tl.load(logits + token * STRIDE + expert, expert < EXPERTS, float("-inf"))
    if GIVEN:
        chosen = tl.load(experts + token * TOP_K + nth, nth < TOP_K, 0)
    else:
        chosen, ranks = nth * 0, ranks_of(row, expert, EXPERTS)
        for place in tl.static_range(TOP_K):
            best = tl.max(ranks)
            chosen = tl.where(nth == place, EXPERTS - best.to(tl.int32), chosen)
            ranks = tl.where(ranks == best, LAST_RANK, ranks)
        tl.store(experts + token * TOP_K + nth, chosen, nth < TOP_K)
    picked = tl.load(logits + token * STRIDE + chosen, nth < TOP_K, float("-inf"))
    over = picked if NORMALISE else row
    row_max = tl.max(over)
    weight = tl.exp(picked - row_max) / exact_sum(tl.exp(over - row_max))
    tl.store(weights + token * TOP_K + nth, weight, nth < TOP_K)


@triton.jit(do_not_specialize=["assignments"], do_not_specialize_on_alignment=["experts"])
def _sort_by_expert(
    experts: tl.tensor, order: tl.tensor, bounds: tl.tensor, assignments: tl.tensor
) -> None:
    """One program per expert. Each counts the lower experts' assignments, so none waits."""
    await_inputs()
    expert, lane = tl.program_id(0), tl.arange(0, _BLOCK)
    before = lane * 0
    for first in range(0, assignments, _BLOCK):
        owner = tl.load(experts + first + lane, first + lane < assignments, expert)
        before += (owner < expert).to(tl.int32)
    end = tl.sum(before)
    tl.store(bounds + 2 * expert, end)
    for first in range(0, assignments, _BLOCK):
        owner = tl.load(experts + first + lane, first + lane < assignments, -1)
        is_own = (owner == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(is_own) - 1, first + lane, is_own > 0)
        end += tl.sum(is_own)
    tl.store(bounds + 2 * expert + 1, end)


def route(
    logits: Tensor, top_k: int, normalise: bool, given: Tensor | None
) -> tuple[Tensor, Tensor]:
    (tokens, num_experts), weights = logits.shape, logits.new_empty(len(logits), top_k)
    experts = torch.empty_like(weights, dtype=torch.int32) if given is None else given
    settings = (num_experts, top_k, normalise, given is not None, logits.stride(0))
    launch(_route, (tokens,), logits, experts, weights, *settings, num_warps=1)
    return experts, weights


def sort_by_expert(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Returns the assignments in order of expert, and each expert's (start, end) among them."""
    order, bounds = experts.new_empty(experts.numel()), experts.new_empty(num_experts, 2)
    launch(_sort_by_expert, (num_experts,), experts, order, bounds, len(order), num_warps=8)
    return order, bounds
