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
    load_window,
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
    """Along axis 2 there is a program for each value head, and one for the key and the query."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + KEY_HEADS * GROUP * VALUE_DIM
    BETAS: tl.constexpr = CHANNELS + KEY_HEADS * GROUP * VALUE_DIM
    COLUMNS: tl.constexpr = BETAS + 2 * KEY_HEADS * GROUP
    GATES: tl.constexpr = KEY_DIM + GROUP * VALUE_DIM
    token, _, live, position, slot, nth, _ = own_tokens(table, positions, is_live, tokens)
    key_head, own = tl.program_id(1), projected + token * COLUMNS
    ring = own if inputs is None else inputs + slot * SLOT_INPUTS
    record = records + (token * KEY_HEADS + key_head) * (GATES + GATE_WORDS + KEY_DIM)
    history = ring, conv, live, position, nth
    if tl.program_id(2) == GROUP:
        within = tl.arange(0, KEY_DIM)[None, :]
        of_query = key_head * KEY_DIM + within
        query_window = load_window(of_query, *history, CHANNELS, TAPS, RING)
        key_window = load_window(KEYS + of_query, *history, CHANNELS, TAPS, RING)
        await_inputs()
        query = convolved(query_window, own + of_query, live, nth, COLUMNS)
        key = convolved(key_window, own + KEYS + of_query, live, nth, COLUMNS)
        query, key = _unit(query) * KEY_DIM**-0.5, _unit(key)
        tl.store(record + within, key, live)
        tl.store(record + GATES + GATE_WORDS + within, query, live)
        tl.store(record + GATES + 2 * GROUP, pairwise_sum(key * query)[:, None], live)
    else:
        member, column = tl.program_id(2), tl.arange(0, VALUE_DIM)[None, :]
        head = key_head * GROUP + member
        channel = 2 * KEYS + head * VALUE_DIM + column
        window = load_window(channel, *history, CHANNELS, TAPS, RING)
        log_rate, bias = (
            tl.load(a_log + head).to(tl.float32),
            tl.load(dt_bias + head).to(tl.float32),
        )
        await_inputs()
        beta = tl.load(own + BETAS + head, live, 0.0).to(tl.float32)
        rate = tl.load(own + BETAS + KEY_HEADS * GROUP + head, live, 0.0).to(tl.float32)
        value = convolved(window, own + channel, live, nth, COLUMNS)
        decay = tl.exp(-tl.exp(log_rate) * softplus(rate + bias))
        tl.store(record + KEY_DIM + member * VALUE_DIM + column, value, live)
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
    token, exists, live, position, slot, _, later = own_tokens(table, positions, is_live, tokens)
    key_head, column = tl.program_id(1), tl.arange(0, VALUE_DIM)[None, :]
    own = projected + token * (CHANNELS + VALUES + 2 * KEY_HEADS * GROUP)
    at, gains = key_head * GROUP * VALUE_DIM + column, tl.load(gain + column).to(tl.float32)
    await_inputs()
    loaded: tl.tuple = ()  # All at once, as a load cannot pass a store.
    for first in tl.static_range(0, GROUP * VALUE_DIM, VALUE_DIM):
        gates = tl.load(own + CHANNELS + at + first, live, 0.0)
        loaded += ((tl.load(raw + token * VALUES + at + first, live, 0.0), gates),)
    if log is not None:
        SHARE: tl.constexpr = CHANNELS // KEY_HEADS
        is_last, place = live & (later < RING), position % RING
        record = records + (token * KEY_HEADS + key_head) * (LOGGED + KEY_DIM)
        logged = log + slot * SLOT_WORDS + (place * KEY_HEADS + key_head) * LOGGED
        copy_rows(record, logged, is_last, LOGGED)
        kept = inputs + slot * SLOT_INPUTS + place * CHANNELS
        copy_rows(own + key_head * SHARE, kept + key_head * SHARE, is_last, SHARE)
    for member in tl.static_range(GROUP):
        x, gates = loaded[member]
        x *= tl.rsqrt(pairwise_sum(x * x) / VALUE_DIM + eps)[:, None]
        tl.store(
            out + token * VALUES + at + member * VALUE_DIM, gated(gates, x * gains, False), exists
        )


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
        _make_records, (*grid, heads.group + 1), projected, records, *weights[:3], *by_token,
        *shape, heads.taps, num_warps=4,
    )  # fmt: skip
    raw = step.recur(records, heads, state)
    launch(
        _gate_and_log, grid, projected, records, raw, out, weights.gain, eps, *by_token,
        *log_of(state), *shape, num_warps=4,
    )  # fmt: skip
    return out
