"""The likeliest ids of each row, found through the maxima of groups of neighbouring logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.triton.launch import await_inputs, launch

GROUP = tl.constexpr(128)
_GROUPS_AT_ONCE = tl.constexpr(32)
LAST_RANK = tl.constexpr(-(2**63))


@triton.jit
def _group_maxima(
    logits: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr, GROUPS: tl.constexpr
) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * _GROUPS_AT_ONCE + tl.arange(0, _GROUPS_AT_ONCE)
    ids = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    block = tl.load(logits + row * VOCAB + ids, ids < VOCAB, float("-inf"))
    tl.store(out + row * GROUPS + group, tl.max(block, 1), group < GROUPS)


@triton.jit
def ranks_of(values: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Integers that order by value, and among equals put the lowest id highest."""
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
    rank = (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) << 32
    return tl.where(ids < VOCAB, rank + (VOCAB - ids), LAST_RANK)


@triton.jit(do_not_specialize=["count"])
def _likeliest(
    logits: tl.tensor, group_max: tl.tensor, out: tl.tensor, count: tl.tensor,
    VOCAB: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row, group = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(GROUPS))
    maxima = tl.load(group_max + row * GROUPS + group, group < GROUPS, 0.0)
    best_left = ranks_of(maxima, group * GROUP, VOCAB)
    taken = tl.full((), 2**63 - 1, tl.int64)
    for nth in range(count):
        best = (VOCAB - tl.max(best_left).to(tl.int32)) // GROUP
        ids = best * GROUP + tl.arange(0, GROUP)
        ranks = ranks_of(tl.load(logits + row * VOCAB + ids, ids < VOCAB, 0.0), ids, VOCAB)
        taken = tl.max(tl.where(ranks < taken, ranks, LAST_RANK))
        # Only a row that holds NaN can run out of ranks.
        tl.store(out + row * count + nth, tl.minimum(VOCAB - taken.to(tl.int32), VOCAB - 1))
        runner_up = tl.max(tl.where(ranks < taken, ranks, LAST_RANK))
        best_left = tl.where(group == best, runner_up, best_left)


def group_maxima(logits: Tensor) -> Tensor:
    rows, vocab = logits.shape
    groups = triton.cdiv(vocab, GROUP.value)
    out, grid = logits.new_empty(rows, groups), (rows, triton.cdiv(groups, _GROUPS_AT_ONCE.value))
    launch(_group_maxima, grid, logits, out, vocab, groups, num_warps=4)
    return out


def likeliest(logits: Tensor, count: int) -> Tensor:
    (rows, vocab), maxima = logits.shape, group_maxima(logits)
    out = logits.new_empty(rows, count, dtype=torch.int32)
    launch(_likeliest, (rows,), logits, maxima, out, count, vocab, maxima.shape[1], num_warps=4)
    return out
