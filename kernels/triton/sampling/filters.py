"""Top-k, top-p and min-p, reduced to one cutoff per row, without a sort.

A cheap lower bound on the cutoff picks the candidates, which are usually few. The cutoff is then
searched for among them. Counts and masses are integers, so the search is exact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.triton.launch import UNIT_MASS, await_inputs, launch
from rollout.kernels.triton.sampling.top_k import GROUP, group_maxima

_BLOCK = tl.constexpr(4096)
_FEW = tl.constexpr(128)
_LEAST_FINITE = tl.constexpr(torch.finfo(torch.float32).min)
_SIGN = tl.constexpr(1 << 31)


@triton.jit
def _ranked_float(rank: tl.tensor) -> tl.tensor:
    """The float32 with this rank among all 2**32 bit patterns, from the most negative up."""
    bits = tl.where(rank >= _SIGN, rank - _SIGN, (2 * _SIGN - 1) - rank)
    return bits.to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _mass(logits: tl.tensor, row_max: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return (tl.exp((logits - row_max) * scale) * UNIT_MASS).to(tl.int64)


@triton.jit
def _weight_from(
    least: tl.tensor, values: tl.tensor, count: tl.tensor, row_max: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """The mass of the values >= least, or their number if `scale` is None."""
    weight = tl.zeros((_BLOCK,), tl.int64)
    for first in range(0, count, _BLOCK):
        nth = first + tl.arange(0, _BLOCK)
        block = tl.load(values + nth, nth < count, float("nan"))
        if scale is None:
            weight += (block >= least).to(tl.int64)
        else:
            weight += tl.where(block >= least, _mass(block, row_max, scale), 0)
    return tl.sum(weight)


@triton.jit
def _search(
    needed: tl.tensor, values: tl.tensor, count: tl.tensor, row_max: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """The largest value at and above which the weight is at least `needed`."""
    if count <= _FEW:  # Try every value at once.
        nth = tl.arange(0, _FEW)
        few = tl.load(values + nth, nth < count, float("nan"))
        each = tl.full((_FEW,), 1, tl.int64) if scale is None else _mass(few, row_max, scale)
        weights = tl.sum(tl.where(few[None, :] >= few[:, None], each[None, :], 0), 1)
        found = tl.max(tl.where(weights >= needed, few, float("-inf")))
    else:
        rank = tl.zeros((), tl.int64)
        step = rank + _SIGN
        for _ in range(32):
            weight = _weight_from(_ranked_float(rank + step), values, count, row_max, scale)
            rank += tl.where(weight >= needed, step, 0)
            step >>= 1
        found = _ranked_float(rank)
    return tl.where(found == found, found, float("-inf"))


@triton.jit
def _gather_from(
    bound: tl.tensor, logits: tl.tensor, maxima: tl.tensor, groups: tl.tensor, out: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Copies out the logits >= bound, and counts them. Reads only the groups that hold one."""
    group = tl.arange(0, maxima.shape[0])
    wanted = ((maxima >= bound) & (group * GROUP < VOCAB)).to(tl.int32)
    tl.store(groups + tl.cumsum(wanted) - 1, group, wanted > 0)
    tl.debug_barrier()
    count, listed = 0, tl.sum(wanted)
    for first in range(0, listed, _BLOCK // GROUP):
        lane = tl.arange(0, _BLOCK)
        nth = first + lane // GROUP
        ids = tl.load(groups + nth, nth < listed, VOCAB // GROUP + 1) * GROUP + lane % GROUP
        block = tl.load(logits + ids, ids < VOCAB, float("nan"))
        kept = (block >= bound).to(tl.int32)
        tl.store(out + count + tl.cumsum(kept) - 1, block, kept > 0)
        count += tl.sum(kept)
    tl.debug_barrier()
    return count


@triton.jit(do_not_specialize_on_alignment=["scales", "top_ks", "top_ps", "log_min_ps"])
def _cutoffs(
    logits: tl.tensor, group_max: tl.tensor, scales: tl.tensor, top_ks: tl.tensor,
    top_ps: tl.tensor, log_min_ps: tl.tensor, groups: tl.tensor, candidates: tl.tensor,
    out: tl.tensor, VOCAB: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row, group = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(GROUPS))
    logits += row * VOCAB
    group_max += row * GROUPS
    candidates += row * VOCAB
    scale, top_k, top_p = tl.load(scales + row), tl.load(top_ks + row), tl.load(top_ps + row)
    maxima = tl.load(group_max + group, group < GROUPS, float("-inf"))
    row_max = tl.max(maxima)

    cutoff = tl.full((), float("-inf"), tl.float32)
    if (top_k > 0) | (top_p < 1):
        if top_k > 0:  # The k-th largest of any subset is no larger than the row's.
            bound = _search(top_k, group_max, GROUPS, row_max, None)
        else:  # All the tokens under this bound together hold less than 1 - top_p of the mass.
            bound = row_max + tl.log((1 - top_p) / (2 * VOCAB)) / scale
        bound = tl.maximum(bound, _LEAST_FINITE)  # A grammar leaves most of a row at -inf.
        count = _gather_from(bound, logits, maxima, groups + row * GROUPS, candidates, VOCAB)

        if top_k > 0:
            cutoff = _search(top_k, candidates, count, row_max, None)
            total = _weight_from(cutoff, candidates, count, row_max, scale)
        else:
            total = _weight_from(cutoff, logits, VOCAB, row_max, scale)
        if top_p < 1:
            needed = tl.ceil(top_p.to(tl.float64) * total.to(tl.float64)).to(tl.int64)
            cutoff = _search(tl.maximum(needed, 1), candidates, count, row_max, scale)
    tl.store(out + row, tl.maximum(cutoff, row_max + tl.load(log_min_ps + row) / scale))


def cutoffs(
    logits: Tensor,
    scale: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    log_min_p: Tensor,
    workspace: Tensor | None = None,
) -> Tensor:
    rows, vocab = logits.shape
    maxima, out = group_maxima(logits), logits.new_empty(rows)
    candidates = torch.empty_like(logits) if workspace is None else workspace
    scratch = torch.empty_like(maxima, dtype=torch.int32), candidates
    tensors = (logits, maxima, scale, top_k, top_p, log_min_p, *scratch, out)
    launch(_cutoffs, (rows,), *tensors, vocab, maxima.shape[1], num_warps=16)
    return out
