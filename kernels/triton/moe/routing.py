"""Chooses each token's experts, and lists the slots expert by expert.

Slot `token * count + nth` is a token's `nth` expert.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.triton.launch import await_inputs, launch
from rollout.kernels.triton.sampling.logprobs import exact_sum
from rollout.kernels.triton.sampling.top_k import LAST_RANK, ranks_of

_SLOTS_AT_ONCE = tl.constexpr(2048)


@triton.jit(do_not_specialize_on_alignment=["experts"])
def _route(
    logits: tl.tensor, experts: tl.tensor, shares: tl.tensor,
    EXPERTS: tl.constexpr, COUNT: tl.constexpr, NORMALISE: tl.constexpr, GIVEN: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, triton.next_power_of_2(EXPERTS))
    nth = tl.arange(0, triton.next_power_of_2(COUNT))
    row = tl.load(logits + token * EXPERTS + expert, expert < EXPERTS, float("-inf"))
    if GIVEN:
        chosen = tl.load(experts + token * COUNT + nth, nth < COUNT, 0)
    else:
        chosen, ranks = nth * 0, ranks_of(row, expert, EXPERTS)
        for place in tl.static_range(COUNT):
            best = tl.max(ranks)
            chosen = tl.where(nth == place, EXPERTS - best.to(tl.int32), chosen)
            ranks = tl.where(ranks == best, LAST_RANK, ranks)
        tl.store(experts + token * COUNT + nth, chosen, nth < COUNT)
    picked = tl.load(logits + token * EXPERTS + chosen, nth < COUNT, float("-inf"))
    pool = picked if NORMALISE else row
    top = tl.max(pool)
    share = tl.exp(picked - top) / exact_sum(tl.exp(pool - top))
    tl.store(shares + token * COUNT + nth, share, nth < COUNT)


@triton.jit(do_not_specialize=["slots"], do_not_specialize_on_alignment=["experts"])
def _list_slots(experts: tl.tensor, order: tl.tensor, bounds: tl.tensor, slots: tl.tensor) -> None:
    """One program per expert. Each counts the slots before its own, so it needs no other."""
    await_inputs()
    expert, lane = tl.program_id(0), tl.arange(0, _SLOTS_AT_ONCE)
    before = lane * 0
    for first in range(0, slots, _SLOTS_AT_ONCE):
        owner = tl.load(experts + first + lane, first + lane < slots, expert)
        before += (owner < expert).to(tl.int32)
    end = tl.sum(before)
    tl.store(bounds + 2 * expert, end)
    for first in range(0, slots, _SLOTS_AT_ONCE):
        owner = tl.load(experts + first + lane, first + lane < slots, -1)
        is_own = (owner == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(is_own) - 1, first + lane, is_own > 0)
        end += tl.sum(is_own)
    tl.store(bounds + 2 * expert + 1, end)


def route(
    logits: Tensor, count: int, normalise: bool, given: Tensor | None
) -> tuple[Tensor, Tensor]:
    (tokens, every), shares = logits.shape, logits.new_empty(len(logits), count)
    experts = torch.empty_like(shares, dtype=torch.int32) if given is None else given
    settings = (every, count, normalise, given is not None)
    launch(_route, (tokens,), logits, experts, shares, *settings, num_warps=1)
    return experts, shares


def list_slots(experts: Tensor, every: int) -> tuple[Tensor, Tensor]:
    """Returns the slots in order of their experts, and each expert's (start, end) among them."""
    order, bounds = experts.new_empty(experts.numel()), experts.new_empty(every, 2)
    launch(_list_slots, (every,), experts, order, bounds, len(order), num_warps=8)
    return order, bounds
