"""One step's runs, and what the kernels before and after the recurrence have in common.

A layer has three kernels. The first reads the convolution's ring, the recurrence reads the log, and
only the last writes those. So no program can overwrite what another still needs. The first two may
read their slots before `await_inputs`, as the kernel just before never writes them.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import recurrent
from rollout.kernels.recurrent import LayerState, RecurrentHeads, Runs
from rollout.kernels.triton.activation import sigmoid
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.recurrent import delta_rule

TOKENS, _TOKEN_WORDS = tl.constexpr(8), tl.constexpr(recurrent.TOKEN_WORDS)
UNALIGNED = ["table", "positions", "is_live"]


@triton.jit
def own_tokens(
    table: tl.tensor, positions: tl.tensor, is_live: tl.tensor, tokens: tl.tensor
) -> tl.tuple:
    """As columns: each one's index, whether it exists and is live, its position and table row."""
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    exists, row = token < tokens, table + token * _TOKEN_WORDS
    live, position = tl.load(is_live + token, exists, 0) > 0, tl.load(positions + token, exists, 0)
    slot = tl.load(row, exists, 0).to(tl.int64)
    return token, exists, live, position, slot, tl.load(row + 1, exists), tl.load(row + 2, exists)


@triton.jit
def load_window(
    channel: tl.tensor, ring: tl.tensor, conv: tl.tensor,
    live: tl.tensor, position: tl.tensor, nth: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """What the convolution needs from before this step, so it may precede `await_inputs`. By
    distance back: the taps, and the inputs that are in the slot's `ring`."""
    which = tl.arange(0, triton.next_power_of_2(TAPS))[None, :]
    by_channel = tl.load(conv + channel.T * TAPS + which, which < TAPS, 0.0).to(tl.float32)
    kept: tl.tuple = (0.0,)
    for back in tl.static_range(1, TAPS):
        if RING > 0:
            at = ring + (position + RING - back) % RING * CHANNELS + channel
            kept += (tl.load(at, live & (position >= back) & (nth < back), 0.0),)
        else:
            kept += (0.0,)
    taps: tl.tuple = ()
    for back in tl.static_range(TAPS):  # A load for each tap would not be contiguous.
        taps += (tl.sum(tl.where(which == TAPS - 1 - back, by_channel, 0.0), 1)[None, :],)
    return taps, kept


@triton.jit
def convolved(
    window: tl.tuple, own: tl.tensor, live: tl.tensor, nth: tl.tensor,
    COLUMNS: tl.constexpr, bias: tl.tensor = None,
) -> tl.tensor:  # fmt: skip
    """`own` points to each token's inputs in its projection."""
    taps, kept = window
    total = tl.zeros(own.shape, tl.float32)
    for back in tl.static_range(len(taps)):
        earlier = tl.load(own - back * COLUMNS, live & (nth >= back), kept[back])
        total = tl.fma(earlier.to(tl.float32), taps[back], total)
    if bias is not None:
        total += tl.load(bias).to(tl.float32)
    return total * sigmoid(total)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """A head that remembers for long has a tiny one, which `1 + power` would round away."""
    power = tl.exp(tl.minimum(x, 20.0))
    small = power * (1 - power * (0.5 - power * (1 / 3)))
    return tl.where(x > 20, x, tl.where(power < 0.01, small, tl.log(1 + power)))


@triton.jit
def copy_rows(source: tl.tensor, target: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> None:
    column = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    mask = wanted & (column < WIDTH)
    tl.store(target + column, tl.load(source + column, mask), mask)


@dataclass(frozen=True)
class Step:
    runs: Runs
    spans: Tensor
    positions: Tensor
    is_live: Tensor
    card: Card

    def by_token(self, tokens: int) -> tuple[object, ...]:
        """The arguments of `own_tokens`."""
        return self.runs.tokens, self.positions, self.is_live, tokens

    def recur(self, records: Tensor, heads: RecurrentHeads, state: LayerState | None) -> Tensor:
        """Each token's float32 output, before the norm and the gate."""
        runs, _, singles = self.runs
        raw = records.new_empty(len(records), heads.value * heads.value_dim)
        for some, is_long in ((range(singles), False), (range(singles, len(runs)), True)):
            if some:
                delta_rule.recur(
                    records, raw, heads, state, runs=runs, spans=self.spans, some=some,
                    is_long=is_long, card=self.card,
                )  # fmt: skip
        return raw


def empty_records(projected: Tensor, heads: RecurrentHeads) -> Tensor:
    words = heads.log_words + heads.key_dim
    return projected.new_empty(len(projected), heads.key, words, dtype=torch.float32)


def log_of(state: LayerState | None) -> tuple[Tensor | None, int]:
    """With its stride from slot to slot."""
    return (None, 0) if state is None else (state.log, state.log.stride(0))


def ring_of(state: LayerState | None) -> tuple[Tensor | None, int, int]:
    """The convolution's inputs, their stride from slot to slot, and the ring's length."""
    if state is None:
        return None, 0, 0
    return state.inputs, state.inputs.stride(0), state.inputs.shape[1]
