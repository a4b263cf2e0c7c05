"""MoE routing: each token's top_k experts and routing weights, and a sort by expert.

Assignment `token * top_k + nth` is a token's `nth` expert.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.layout import LEAST_SCORE_SUM, SigmoidRouting
from rollout.kernels.triton.activation import sigmoid
from rollout.kernels.triton.launch import await_inputs, launch
from rollout.kernels.triton.reductions import pairwise_sum
from rollout.kernels.triton.sampling.logprobs import exact_sum
from rollout.kernels.triton.sampling.top_k import LAST_RANK, ranks_of

_BLOCK = tl.constexpr(2048)
_LEAST_SUM = tl.constexpr(LEAST_SCORE_SUM)


@triton.jit
def _best(ranks: tl.tensor, EXPERTS: tl.constexpr, TOP_K: tl.constexpr) -> tl.tensor:
    nth = tl.arange(0, triton.next_power_of_2(TOP_K))
    chosen = nth * 0
    for place in tl.static_range(TOP_K):
        best = tl.max(ranks)
        chosen = tl.where(nth == place, EXPERTS - best.to(tl.int32), chosen)
        ranks = tl.where(ranks == best, LAST_RANK, ranks)
    return chosen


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
        chosen = _best(ranks_of(row, expert, EXPERTS), EXPERTS, TOP_K)
        tl.store(experts + token * TOP_K + nth, chosen, nth < TOP_K)
    picked = tl.load(logits + token * STRIDE + chosen, nth < TOP_K, float("-inf"))
    over = picked if NORMALISE else row
    row_max = tl.max(over)
    weight = tl.exp(picked - row_max) / exact_sum(tl.exp(over - row_max))
    tl.store(weights + token * TOP_K + nth, weight, nth < TOP_K)


@triton.jit
def _in_top_groups(scores: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr) -> tl.tensor:
    """By row of `scores` [groups, experts of a group]. Of equal groups the lowest wins."""
    group, member = tl.arange(0, scores.shape[0]), tl.arange(0, scores.shape[1])[None, :]
    best, best_at = tl.max(scores, 1, return_indices=True)
    second = tl.max(tl.where(member == best_at[:, None], float("-inf"), scores), 1)
    ranks = ranks_of(best + second, group, GROUPS)
    return tl.sum((ranks[None, :] > ranks[:, None]).to(tl.int32), 1) < TOP_GROUPS


@triton.jit(do_not_specialize_on_alignment=["experts", "choice_bias"])
def _route_by_sigmoid(
    logits: tl.tensor, experts: tl.tensor, weights: tl.tensor,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALISE: tl.constexpr, GIVEN: tl.constexpr,
    STRIDE: tl.constexpr, choice_bias: tl.tensor,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SCALE: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    SIZE: tl.constexpr = EXPERTS // GROUPS
    token, nth = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(TOP_K))
    logits += token * STRIDE
    if GIVEN:
        chosen = tl.load(experts + token * TOP_K + nth, nth < TOP_K, 0)
    else:
        group = tl.arange(0, triton.next_power_of_2(GROUPS))[:, None]
        member = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
        expert = tl.where(member < SIZE, group * SIZE + member, EXPERTS)
        scores = sigmoid(tl.load(logits + expert, expert < EXPERTS, 0.0))
        scores += tl.load(choice_bias + expert, expert < EXPERTS, float("-inf"))
        ranks = ranks_of(scores, expert, EXPERTS)
        if TOP_GROUPS < GROUPS:
            ranks = tl.where(_in_top_groups(scores, GROUPS, TOP_GROUPS)[:, None], ranks, LAST_RANK)
        chosen = _best(ranks, EXPERTS, TOP_K)
        tl.store(experts + token * TOP_K + nth, chosen, nth < TOP_K)
    picked = sigmoid(tl.load(logits + chosen, nth < TOP_K, float("-inf")))
    if NORMALISE:
        picked /= pairwise_sum(picked[None, :]) + _LEAST_SUM
    tl.store(weights + token * TOP_K + nth, picked * SCALE, nth < TOP_K)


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
    logits: Tensor,
    top_k: int,
    normalise: bool,
    given: Tensor | None,
    sigmoid: SigmoidRouting | None = None,
) -> tuple[Tensor, Tensor]:
    (tokens, num_experts), weights = logits.shape, logits.new_empty(len(logits), top_k)
    experts = torch.empty_like(weights, dtype=torch.int32) if given is None else given
    settings = (num_experts, top_k, normalise, given is not None, logits.stride(0))
    arguments = logits, experts, weights, *settings
    if sigmoid is None:
        launch(_route, (tokens,), *arguments, num_warps=1)
    else:
        launch(_route_by_sigmoid, (tokens,), *arguments, *sigmoid, num_warps=1)
    return experts, weights


def sort_by_expert(experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Returns the assignments in order of expert, and each expert's (start, end) among them."""
    order, bounds = experts.new_empty(experts.numel()), experts.new_empty(num_experts, 2)
    launch(_sort_by_expert, (num_experts,), experts, order, bounds, len(order), num_warps=8)
    return order, bounds
