"""What the gated delta net does before and after the recurrence, for several tokens at once."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import recurrent
from rollout.kernels.recurrent import DeltaHeads, DeltaWeights, LayerState
from rollout.kernels.triton.activation import gated, sigmoid
from rollout.kernels.triton.launch import await_inputs, launch
from rollout.kernels.triton.recurrent.delta_rule import GATE_WORDS
from rollout.kernels.triton.recurrent.step import (
    TOKENS,
    UNALIGNED,
    Step,
    convolved,
    copy_rows,
    empty_records,
    log_of,
    own_tokens,
    ring_of,
    softplus,
)
from rollout.kernels.triton.reductions import pairwise_sum

_L2_EPS = tl.constexpr(recurrent.L2_EPS)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(pairwise_sum(x * x) + _L2_EPS)[:, None]


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=UNALIGNED)
def _make_records(
    projected: tl.tensor, records: tl.tensor, conv: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor,
    table: tl.tensor, positions: tl.tensor, is_live: tl.tensor, tokens: tl.tensor,
    inputs: tl.tensor, SLOT_INPUTS: tl.constexpr, RING: tl.constexpr,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:  # fmt: skip
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + KEY_HEADS * GROUP * VALUE_DIM
    BETAS: tl.constexpr = CHANNELS + KEY_HEADS * GROUP * VALUE_DIM
    COLUMNS: tl.constexpr = BETAS + 2 * KEY_HEADS * GROUP
    GATES: tl.constexpr = KEY_DIM + GROUP * VALUE_DIM
    await_inputs()
    token, _, live, position, slot, nth, _ = own_tokens(table, positions, is_live, tokens)
    key_head, own = tl.program_id(1), projected + token * COLUMNS
    ring = own if inputs is None else inputs + slot * SLOT_INPUTS
    record = records + (token * KEY_HEADS + key_head) * (GATES + GATE_WORDS + KEY_DIM)
    history = own, ring, conv, live, position, nth

    column = tl.arange(0, KEY_DIM)[None, :]
    channel = key_head * KEY_DIM + column
    query = _unit(convolved(channel, *history, COLUMNS, CHANNELS, TAPS, RING)) * KEY_DIM**-0.5
    key = _unit(convolved(KEYS + channel, *history, COLUMNS, CHANNELS, TAPS, RING))
    tl.store(record + column, key, live)
    tl.store(record + GATES + GATE_WORDS + column, query, live)
    tl.store(record + GATES + 2 * GROUP, pairwise_sum(key * query)[:, None], live)
    column = tl.arange(0, VALUE_DIM)[None, :]
    for member in tl.static_range(GROUP):
        head = key_head * GROUP + member
        channel = 2 * KEYS + head * VALUE_DIM + column
        value = convolved(channel, *history, COLUMNS, CHANNELS, TAPS, RING)
        tl.store(record + KEY_DIM + member * VALUE_DIM + column, value, live)
        beta = tl.load(own + BETAS + head, live, 0.0).to(tl.float32)
        rate = tl.load(own + BETAS + KEY_HEADS * GROUP + head, live, 0.0).to(tl.float32)
        rate = softplus(rate + tl.load(dt_bias + head).to(tl.float32))
        decay = tl.exp(-tl.exp(tl.load(a_log + head).to(tl.float32)) * rate)
        tl.store(record + GATES + member, decay, live)
        tl.store(record + GATES + GROUP + member, sigmoid(beta), live)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=UNALIGNED)
def _gate_and_log(
    projected: tl.tensor, records: tl.tensor, raw: tl.tensor, out: tl.tensor,
    gain: tl.tensor, eps: tl.tensor,
    table: tl.tensor, positions: tl.tensor, is_live: tl.tensor, tokens: tl.tensor,
    log: tl.tensor, SLOT_WORDS: tl.constexpr,
    inputs: tl.tensor, SLOT_INPUTS: tl.constexpr, RING: tl.constexpr,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    VALUES: tl.constexpr = KEY_HEADS * GROUP * VALUE_DIM
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUES
    LOGGED: tl.constexpr = KEY_DIM + GROUP * VALUE_DIM + GATE_WORDS
    await_inputs()
    token, exists, live, position, slot, _, later = own_tokens(table, positions, is_live, tokens)
    key_head, column = tl.program_id(1), tl.arange(0, VALUE_DIM)[None, :]
    own = projected + token * (CHANNELS + VALUES + 2 * KEY_HEADS * GROUP)
    gains = tl.load(gain + column).to(tl.float32)
    for member in tl.static_range(GROUP):
        at = (key_head * GROUP + member) * VALUE_DIM + column
        x = tl.load(raw + token * VALUES + at, live, 0.0)
        x *= tl.rsqrt(pairwise_sum(x * x) / VALUE_DIM + eps)[:, None]
        gates = tl.load(own + CHANNELS + at, live, 0.0)
        tl.store(out + token * VALUES + at, gated(gates, x * gains, False), exists)
    if log is not None:
        SHARE: tl.constexpr = CHANNELS // KEY_HEADS
        is_last, place = live & (later < RING), position % RING
        record = records + (token * KEY_HEADS + key_head) * (LOGGED + KEY_DIM)
        logged = log + slot * SLOT_WORDS + (place * KEY_HEADS + key_head) * LOGGED
        copy_rows(record, logged, is_last, LOGGED)
        kept = inputs + slot * SLOT_INPUTS + place * CHANNELS
        copy_rows(own + key_head * SHARE, kept + key_head * SHARE, is_last, SHARE)


def delta_net(
    step: Step,
    projected: Tensor,
    heads: DeltaHeads,
    weights: DeltaWeights,
    eps: float,
    state: LayerState | None,
) -> Tensor:
    records, by_token = empty_records(projected, heads), step.by_token(len(projected))
    out = projected.new_empty(len(projected), heads.value * heads.value_dim)
    grid = triton.cdiv(len(projected), TOKENS.value), heads.key
    shape = *ring_of(state), heads.key, heads.group, heads.key_dim, heads.value_dim
    launch(
        _make_records, grid, projected, records, *weights[:3], *by_token, *shape, heads.taps,
        num_warps=4,
    )  # fmt: skip
    raw = step.recur(records, heads, state)
    launch(
        _gate_and_log, grid, projected, records, raw, out, weights.gain, eps, *by_token,
        *log_of(state), *shape, num_warps=4,
    )  # fmt: skip
    return out
