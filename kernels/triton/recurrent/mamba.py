"""What Mamba2 does before and after the recurrence, for several tokens at once.

A token's record has B, then dt * x for each head of the group, their decays, and C.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.recurrent import LayerState, MambaHeads, MambaWeights
from rollout.kernels.triton.activation import gated
from rollout.kernels.triton.launch import await_inputs, launch
from rollout.kernels.triton.recurrent.delta_rule import GATE_WORDS
from rollout.kernels.triton.recurrent.step import (
    TOKENS,
    UNALIGNED,
    Step,
    convolved,
    copy_rows,
    empty_records,
    load_window,
    log_of,
    own_tokens,
    ring_of,
    softplus,
)
from rollout.kernels.triton.reductions import pairwise_sum

_BLOCK = tl.constexpr(256)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=UNALIGNED)
def _make_mamba_records(
    projected: tl.tensor, records: tl.tensor, skipped: tl.tensor,
    conv: tl.tensor, bias: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, skip: tl.tensor,
    table: tl.tensor, positions: tl.tensor, is_live: tl.tensor, tokens: tl.tensor,
    inputs: tl.tensor, SLOT_INPUTS: tl.constexpr, RING: tl.constexpr,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Along axis 2 there is a program for each head of the group, and one for B and C."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = KEY_HEADS * GROUP * VALUE_DIM
    CHANNELS: tl.constexpr = VALUES + 2 * KEYS
    COLUMNS: tl.constexpr = VALUES + CHANNELS + KEY_HEADS * GROUP
    GATES: tl.constexpr = KEY_DIM + GROUP * VALUE_DIM
    await_inputs()
    token, _, live, position, slot, nth, _ = own_tokens(table, positions, is_live, tokens)
    key_head, member, own = tl.program_id(1), tl.program_id(2), projected + token * COLUMNS + VALUES
    ring = own if inputs is None else inputs + slot * SLOT_INPUTS
    record = records + (token * KEY_HEADS + key_head) * (GATES + GATE_WORDS + KEY_DIM)
    history = ring, conv, live, position, nth
    if member == GROUP:
        within = tl.arange(0, KEY_DIM)[None, :]
        of_key = VALUES + key_head * KEY_DIM + within
        of_query = of_key + KEYS
        key_window = load_window(of_key, *history, CHANNELS, TAPS, RING)
        query_window = load_window(of_query, *history, CHANNELS, TAPS, RING)
        key = convolved(key_window, own + of_key, live, nth, COLUMNS, bias + of_key)
        query = convolved(query_window, own + of_query, live, nth, COLUMNS, bias + of_query)
        tl.store(record + within, key, live)
        tl.store(record + GATES + GATE_WORDS + within, query, live)
    else:
        head = key_head * GROUP + member
        column = tl.arange(0, triton.next_power_of_2(VALUE_DIM))[None, :]
        channel, kept = head * VALUE_DIM + column, live & (column < VALUE_DIM)
        window = load_window(channel, *history, CHANNELS, TAPS, RING)
        value = convolved(window, own + channel, live, nth, COLUMNS, bias + channel)
        step = tl.load(own + CHANNELS + head, live, 0.0).to(tl.float32)
        step = softplus(step + tl.load(dt_bias + head).to(tl.float32))
        decay = tl.exp(-tl.exp(tl.load(a_log + head).to(tl.float32)) * step)
        tl.store(record + KEY_DIM + member * VALUE_DIM + column, value * step, kept)
        tl.store(record + GATES + member, decay, live)
        factor = tl.load(skip + head).to(tl.float32)
        tl.store(skipped + token * VALUES + channel, value * factor, kept)


@triton.jit
def _copy_long(
    source: tl.tensor, target: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr
) -> None:
    for first in tl.static_range(0, WIDTH, _BLOCK):
        copy_rows(source + first, target + first, wanted, min(_BLOCK, WIDTH - first))


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=UNALIGNED)
def _norm_and_log(
    projected: tl.tensor, records: tl.tensor, raw: tl.tensor, skipped: tl.tensor, out: tl.tensor,
    gain: tl.tensor, eps: tl.tensor,
    table: tl.tensor, positions: tl.tensor, is_live: tl.tensor, tokens: tl.tensor,
    log: tl.tensor, SLOT_WORDS: tl.constexpr,
    inputs: tl.tensor, SLOT_INPUTS: tl.constexpr, RING: tl.constexpr,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = GROUP * VALUE_DIM
    VALUES: tl.constexpr = KEY_HEADS * WIDTH
    SHARE: tl.constexpr = WIDTH + 2 * KEY_DIM
    LOGGED: tl.constexpr = KEY_DIM + WIDTH + GATE_WORDS
    await_inputs()
    token, exists, live, position, slot, _, later = own_tokens(table, positions, is_live, tokens)
    key_head, column = tl.program_id(1), tl.arange(0, _BLOCK)[None, :]
    own = projected + token * (VALUES + KEY_HEADS * (SHARE + GROUP))
    channel = key_head * WIDTH + column
    at = token * VALUES + channel
    blocks: tl.tuple = ()
    squares = tl.zeros((TOKENS, _BLOCK), tl.float32)
    for first in tl.static_range(0, WIDTH, _BLOCK):
        mask = live & (first + column < WIDTH)
        summed = tl.load(raw + at + first, mask, 0.0) + tl.load(skipped + at + first, mask, 0.0)
        block = gated(tl.load(own + channel + first, mask, 0.0), summed, False)
        blocks += (block,)
        squares = tl.fma(block, block, squares)
    inverse = tl.rsqrt(pairwise_sum(squares) / WIDTH + eps)[:, None]
    for first in tl.static_range(0, WIDTH, _BLOCK):
        gains = tl.load(gain + channel + first, first + column < WIDTH).to(tl.float32)
        normed = blocks[first // _BLOCK] * inverse * gains
        tl.store(out + at + first, normed, exists & (first + column < WIDTH))
    if log is not None:
        is_last, place = live & (later < RING), position % RING
        record = records + (token * KEY_HEADS + key_head) * (LOGGED + KEY_DIM)
        logged = log + slot * SLOT_WORDS + (place * KEY_HEADS + key_head) * LOGGED
        _copy_long(record, logged, is_last, LOGGED)
        kept = inputs + slot * SLOT_INPUTS + (place * KEY_HEADS + key_head) * SHARE
        _copy_long(own + VALUES + key_head * SHARE, kept, is_last, SHARE)


def mamba(
    step: Step,
    projected: Tensor,
    heads: MambaHeads,
    weights: MambaWeights,
    eps: float,
    state: LayerState | None,
) -> Tensor:
    records, by_token = empty_records(projected, heads), step.by_token(len(projected))
    out = projected.new_empty(len(projected), heads.value * heads.value_dim)
    skipped = torch.empty_like(out, dtype=torch.float32)
    grid = triton.cdiv(len(projected), TOKENS.value), heads.key
    shape = *ring_of(state), heads.key, heads.group, heads.key_dim, heads.value_dim
    launch(
        _make_mamba_records, (*grid, heads.group + 1), projected, records, skipped, *weights[:5],
        *by_token, *shape, heads.taps, num_warps=4,
    )  # fmt: skip
    raw = step.recur(records, heads, state)
    launch(
        _norm_and_log, grid, projected, records, raw, skipped, out, weights.gain, eps, *by_token,
        *log_of(state), *shape, num_warps=8,
    )  # fmt: skip
    return out
