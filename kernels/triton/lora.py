"""Batched LoRA: `_shrink` multiplies by lora_A, and `_expand` by lora_B and adds the base output.

The shrink has too few columns to fill the GPU, so it uses split-K, with parts of a fixed length
that the expand adds in order. A tile of tokens loops over the adapters that its tokens use.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.layout import Adapt, LowRank
from rollout.kernels.triton.activation import gated
from rollout.kernels.triton.gemm.tiling import choose_adapter_tilings
from rollout.kernels.triton.launch import await_inputs, launch, prefetch, release_next

_PART = tl.constexpr(1024)  # The split-K length. Changing it changes the bits.


@triton.jit
def _slot_after(slot: tl.tensor, own: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """The next adapter slot that a token of the tile uses. With one slot it need not read `own`."""
    return slot + 1 if SLOTS == 1 else tl.min(tl.where(own > slot, own, SLOTS))


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slot_of"])
def _shrink(
    x: tl.tensor, factors: tl.tensor, slot_of: tl.tensor, parts: tl.tensor, tokens: tl.tensor,
    SLOTS: tl.constexpr, RANK: tl.constexpr, DEPTH: tl.constexpr, OVERLAP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """OVERLAP runs it beside the base GEMM (PDL), which has already waited for `x`."""
    if OVERLAP:
        release_next()
    else:
        await_inputs()
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    part, rank = tl.program_id(1), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    own = tl.load(slot_of + token, token < tokens, SLOTS)
    slot = _slot_after(tl.full((), -1, tl.int32), own, SLOTS)
    while slot < SLOTS:
        rows, in_rank = factors + (slot.to(tl.int64) * RANK + rank)[:, None] * DEPTH, rank < RANK
        acc = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, _PART, STEP):
            at = (part * _PART + first + tl.arange(0, STEP))[None, :]
            live = (token < tokens)[:, None] & (at < DEPTH)
            left = tl.load(x + token[:, None] * DEPTH + at, live, 0.0)
            right = tl.load(rows + at, in_rank[:, None] & (at < DEPTH), 0.0)
            acc = tl.dot(left, right.T, acc, input_precision="ieee")
        offsets = (token * tl.num_programs(1) + part)[:, None] * RANK + rank[None, :]
        tl.store(parts + offsets, acc, (own == slot)[:, None] & in_rank[None, :])
        slot = _slot_after(slot, own, SLOTS)
    if OVERLAP:
        await_inputs()  # `_expand` waits for this kernel only, so the base GEMM must end first.


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["slot_of"])
def _expand(
    parts: tl.tensor, factors: tl.tensor, slot_of: tl.tensor, base: tl.tensor, out: tl.tensor,
    tokens: tl.tensor, SLOTS: tl.constexpr, RANK: tl.constexpr, PARTS: tl.constexpr,
    WIDTH: tl.constexpr, GELU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """It follows `_shrink`, so only `parts` and `base` may be unfinished when it starts."""
    token = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    live, in_width = (token < tokens)[:, None], column < WIDTH
    offsets = token[:, None] * WIDTH + column[None, :]
    own = tl.load(slot_of + token, token < tokens, SLOTS)
    slot = _slot_after(tl.full((), -1, tl.int32), own, SLOTS)
    prefetch(factors + (slot.to(tl.int64) * WIDTH + column) * RANK, in_width & (slot < SLOTS))
    await_inputs()
    result = tl.load(base + offsets, live & in_width[None, :], 0.0)
    while slot < SLOTS:
        rows = factors + (slot.to(tl.int64) * WIDTH + column)[:, None] * RANK
        delta = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in tl.range(0, RANK, STEP, num_stages=1):
            rank = (first + tl.arange(0, STEP))[None, :]
            right = tl.load(rows + rank, in_width[:, None] & (rank < RANK), 0.0)
            inner, at = tl.zeros((ROWS, STEP), tl.float32), token[:, None] * (PARTS * RANK) + rank
            for part in tl.static_range(PARTS):
                inner += tl.load(parts + at + part * RANK, live & (rank < RANK), 0.0)
            delta = tl.dot(inner.to(right.dtype), right.T, delta, input_precision="ieee")
        # The `where` also keeps Triton from using `result` as the dot's accumulator.
        is_own = (own == slot)[:, None]
        result = (tl.where(is_own, delta, 0.0) + result.to(tl.float32)).to(result.dtype)
        slot = _slot_after(slot, own, SLOTS)
    if GELU is None:
        tl.store(out + offsets, result, live & in_width[None, :])
    else:
        gates, ups = result.reshape(ROWS, COLUMNS // 2, 2).split()
        pair = (tl.program_id(0) * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2))[None, :]
        target = out + token[:, None] * (WIDTH // 2) + pair
        tl.store(target, gated(gates, ups, GELU), live & (pair < WIDTH // 2))


def plan_adapters(slot_of: Tensor, slots: int) -> Adapt:
    tokens = len(slot_of)

    def adapt(
        x: Tensor, adapters: LowRank, base: Tensor, gelu: bool | None = None, overlap: bool = False
    ) -> Tensor:
        (_, rank, depth), width = adapters.lora_a.shape, base.shape[1]
        shrink, expand = choose_adapter_tilings(tokens, rank, width, x.itemsize)
        count = triton.cdiv(depth, _PART.value)
        parts = x.new_empty(tokens, count, rank, dtype=torch.float32)
        out = base.new_empty(tokens, width if gelu is None else width // 2)
        launch(
            _shrink, (triton.cdiv(tokens, shrink.rows), count, triton.cdiv(rank, shrink.columns)),
            x, adapters.lora_a, slot_of, parts, tokens, slots, rank, depth, overlap, *shrink[:3],
            num_warps=shrink.warps, num_stages=shrink.stages,
        )  # fmt: skip
        launch(
            _expand, (triton.cdiv(width, expand.columns), triton.cdiv(tokens, expand.rows)),
            parts, adapters.lora_b, slot_of, base, out, tokens, slots, rank, count, width, gelu,
            *expand[:3], num_warps=expand.warps,
        )  # fmt: skip
        return out

    return adapt
