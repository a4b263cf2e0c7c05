"""What comes before and after the recurrence: all of it for several tokens at once.

The first kernel reads the convolution's ring, the recurrence reads the log, and only the last
kernel writes those. So no program can overwrite what another still needs.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import recurrent
from rollout.kernels.recurrent import DeltaHeads, DeltaWeights, LayerState, Recur, Runs
from rollout.kernels.triton.activation import gated, sigmoid
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.launch import await_inputs, launch
from rollout.kernels.triton.recurrent import delta_rule
from rollout.kernels.triton.recurrent.delta_rule import GATE_WORDS
from rollout.kernels.triton.reductions import pairwise_sum

_TOKENS, _TOKEN_WORDS = tl.constexpr(8), tl.constexpr(recurrent.TOKEN_WORDS)
_L2_EPS = tl.constexpr(recurrent.L2_EPS)
_UNALIGNED = ["table", "positions", "is_live"]


@triton.jit
def _own_tokens(
    table: tl.tensor, positions: tl.tensor, is_live: tl.tensor, tokens: tl.tensor
) -> tl.tuple:
    """As columns: each one's index, whether it exists and is live, its position and table row."""
    token = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    exists, row = token < tokens, table + token * _TOKEN_WORDS
    live, position = tl.load(is_live + token, exists, 0) > 0, tl.load(positions + token, exists, 0)
    slot = tl.load(row, exists, 0).to(tl.int64)
    return token, exists, live, position, slot, tl.load(row + 1, exists), tl.load(row + 2, exists)


@triton.jit
def _convolved(
    channel: tl.tensor, own: tl.tensor, ring: tl.tensor, conv: tl.tensor,
    live: tl.tensor, position: tl.tensor, nth: tl.tensor,
    COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`own` points to each token's projection, and `ring` to its slot's earlier inputs."""
    total = tl.zeros((_TOKENS, channel.shape[1]), tl.float32)
    for back in tl.static_range(TAPS):
        at = own - back * COLUMNS
        if RING > 0:
            at = tl.where(nth >= back, at, ring + (position + RING - back) % RING * CHANNELS)
        earlier = tl.load(at + channel, live & (position >= back), 0.0).to(tl.float32)
        tap = tl.load(conv + channel * TAPS + (TAPS - 1 - back)).to(tl.float32)
        total = tl.fma(earlier, tap, total)
    return total * sigmoid(total)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(pairwise_sum(x * x) + _L2_EPS)[:, None]


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """A head that remembers for long has a tiny one, which `1 + power` would round away."""
    power = tl.exp(tl.minimum(x, 20.0))
    small = power * (1 - power * (0.5 - power * (1 / 3)))
    return tl.where(x > 20, x, tl.where(power < 0.01, small, tl.log(1 + power)))


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=_UNALIGNED)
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
    token, _, live, position, slot, nth, _ = _own_tokens(table, positions, is_live, tokens)
    key_head, own = tl.program_id(1), projected + token * COLUMNS
    ring = own if inputs is None else inputs + slot * SLOT_INPUTS
    record = records + (token * KEY_HEADS + key_head) * (GATES + GATE_WORDS + KEY_DIM)
    history = own, ring, conv, live, position, nth

    column = tl.arange(0, KEY_DIM)[None, :]
    channel = key_head * KEY_DIM + column
    query = _unit(_convolved(channel, *history, COLUMNS, CHANNELS, TAPS, RING)) * KEY_DIM**-0.5
    key = _unit(_convolved(KEYS + channel, *history, COLUMNS, CHANNELS, TAPS, RING))
    tl.store(record + column, key, live)
    tl.store(record + GATES + GATE_WORDS + column, query, live)
    tl.store(record + GATES + 2 * GROUP, pairwise_sum(key * query)[:, None], live)
    column = tl.arange(0, VALUE_DIM)[None, :]
    for member in tl.static_range(GROUP):
        head = key_head * GROUP + member
        channel = 2 * KEYS + head * VALUE_DIM + column
        value = _convolved(channel, *history, COLUMNS, CHANNELS, TAPS, RING)
        tl.store(record + KEY_DIM + member * VALUE_DIM + column, value, live)
        beta = tl.load(own + BETAS + head, live, 0.0).to(tl.float32)
        rate = tl.load(own + BETAS + KEY_HEADS * GROUP + head, live, 0.0).to(tl.float32)
        rate = _softplus(rate + tl.load(dt_bias + head).to(tl.float32))
        decay = tl.exp(-tl.exp(tl.load(a_log + head).to(tl.float32)) * rate)
        tl.store(record + GATES + member, decay, live)
        tl.store(record + GATES + GROUP + member, sigmoid(beta), live)


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    mask = wanted & (column < WIDTH)
    tl.store(target + column, tl.load(source + column, mask), mask)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=_UNALIGNED)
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
    token, exists, live, position, slot, _, later = _own_tokens(table, positions, is_live, tokens)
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
        _copy(record, logged, is_last, LOGGED)
        kept = inputs + slot * SLOT_INPUTS + place * CHANNELS
        _copy(own + key_head * SHARE, kept + key_head * SHARE, is_last, SHARE)


@dataclass(frozen=True)
class _Recurrence:
    runs: Runs
    spans: Tensor
    positions: Tensor
    is_live: Tensor
    card: Card

    def __call__(
        self,
        projected: Tensor,
        heads: DeltaHeads,
        weights: DeltaWeights,
        eps: float,
        state: LayerState | None,
    ) -> Tensor:
        (runs, table, singles), tokens = self.runs, len(projected)
        words = heads.log_words + heads.key_dim
        records = projected.new_empty(tokens, heads.key, words, dtype=torch.float32)
        out = projected.new_empty(tokens, heads.value * heads.value_dim)
        raw = torch.empty_like(out, dtype=torch.float32)
        grid = triton.cdiv(tokens, _TOKENS.value), heads.key
        step = table, self.positions, self.is_live, tokens
        shape = heads.key, heads.group, heads.key_dim, heads.value_dim
        log = (None, 0) if state is None else (state.log, state.log.stride(0))
        inputs: tuple[Tensor | None, int, int] = None, 0, 0
        if state is not None:
            inputs = state.inputs, state.inputs.stride(0), state.inputs.shape[1]
        launch(
            _make_records, grid, projected, records, *weights[:3], *step, *inputs, *shape,
            heads.taps, num_warps=4,
        )  # fmt: skip
        for some, is_long in ((range(singles), False), (range(singles, len(runs)), True)):
            if some:
                delta_rule.recur(
                    records, raw, heads, state, runs=runs, spans=self.spans, some=some,
                    is_long=is_long, card=self.card,
                )  # fmt: skip
        launch(
            _gate_and_log, grid, projected, records, raw, out, weights.gain, eps, *step, *log,
            *inputs, *shape, num_warps=4,
        )  # fmt: skip
        return out


def plan_recurrence(
    runs: Runs, positions: Tensor, is_live: Tensor, bases: Tensor | None, card: Card
) -> Recur:
    spans = delta_rule.choose_folds(runs.runs, positions, is_live, bases)
    return _Recurrence(runs, spans, positions, is_live, card)
