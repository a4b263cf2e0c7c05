"""The arithmetic and state of the gated delta rule and of Mamba2, as both back ends have them.

The definition is the plain recurrence in float32. For each token and value head, with a matrix S:

    delta = beta * (value - decay * S @ key)
    output = decay * S @ query + delta * (key @ query)
    S = decay * S + outer(delta, key)

Mamba2's is the same, with its B as the key, its C as the query, and `delta = dt * x`.

A state slot holds S as it was at some earlier position, its base, and a log of each token's key,
decay and delta since. A step replays the log, which takes no sum and so gives the same bits. It
writes S back only once `FOLD` tokens have gathered. The log is a ring by position, so dropping a
token that has not been folded, such as a rejected draft, takes no work.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # The scheduler reads this file, and needs no torch.
    from torch import Tensor

FOLD = 8
MOST_TAPS = 8
"""Of the convolution. Its inputs have a ring of the log's length, which must reach back so far."""

L2_EPS = 1e-6
GATE_WORDS, MOST_GROUP = 32, 15  # Two for each value head of a key head, and one more.
MOST_MAMBA_GROUP = GATE_WORDS  # It has only a decay for each.
RUN_WORDS, TOKEN_WORDS = 4, 3


@dataclass(frozen=True)
class RecurrentHeads(ABC):
    """The shape of one recurrent layer."""

    key: int
    value: int
    key_dim: int
    value_dim: int
    taps: int  # Of the causal convolution over the queries, keys and values.

    @property
    def group(self) -> int:
        """Value heads per key head."""
        return self.value // self.key

    @property
    @abstractmethod
    def columns(self) -> list[int]:
        """Of its projection."""

    @property
    def channels(self) -> int:
        return 2 * self.key * self.key_dim + self.value * self.value_dim

    @property
    def log_words(self) -> int:
        """Of one token and key head: its key, its value heads' deltas, and their decays."""
        return self.key_dim + self.group * self.value_dim + GATE_WORDS


class DeltaHeads(RecurrentHeads):
    @property
    def columns(self) -> list[int]:
        """Queries, keys, values, output gates, betas and decays."""
        keys, values = self.key * self.key_dim, self.value * self.value_dim
        return [keys, keys, values, values, self.value, self.value]


class MambaHeads(RecurrentHeads):
    """A key head is one of Mamba2's groups, and `key_dim` its state size."""

    @property
    def columns(self) -> list[int]:
        """Output gates (z), values (x), keys (B), queries (C) and time steps (dt)."""
        keys, values = self.key * self.key_dim, self.value * self.value_dim
        return [values, values, keys, keys, self.value]


class MambaWeights(NamedTuple):
    conv: Tensor  # [channels, taps]
    conv_bias: Tensor
    a_log: Tensor  # [value heads]. A decay is exp(-exp(a_log) * dt).
    dt_bias: Tensor  # dt is softplus(its column + dt_bias).
    skip: Tensor  # [value heads]: D, the factor of x in the output.
    gain: Tensor  # [value heads * value_dim], of the RMSNorm over each group's gated output.


class DeltaWeights(NamedTuple):
    conv: Tensor  # [channels, taps]
    a_log: Tensor  # [value heads]. A decay is exp(-exp(a_log) * softplus(its column + dt_bias)).
    dt_bias: Tensor
    gain: Tensor  # [value_dim], of the RMSNorm over each head's output.


class LayerState(NamedTuple):
    """One layer's share of the state pool. Slots are far apart, and each is contiguous."""

    matrices: Tensor  # float32 [slots, value heads, value_dim, key_dim]
    log: Tensor  # float32 [slots, ring, key heads, log_words]
    inputs: Tensor  # [slots, ring, channels], of the convolution


class Runs(NamedTuple):
    """A step's tokens as runs that each continue one slot's state, in int32 on the device."""

    runs: Tensor  # [entries, (first token, slot, tokens, how far past its start it may fold)]
    tokens: Tensor  # [tokens, (slot, how many of its run come before it, how many after)]
    singles: int  # So many leading entries have one token. A draft is in the run before it.

    @classmethod
    def of(cls, table: Tensor, entries: int, singles: int) -> Runs:
        """`table` is from `run_table`."""
        runs, tokens = table[: entries * RUN_WORDS], table[entries * RUN_WORDS :]
        return cls(runs.view(-1, RUN_WORDS), tokens.view(-1, TOKEN_WORDS), singles)


def run_table(
    counts: NDArray[np.int64],
    slots: NDArray[np.int64],
    lags: NDArray[np.int64],
    depths: NDArray[np.int64],
) -> NDArray[np.int32]:
    """All are by entry. A run never folds its last token, its drafts, or if it decodes, the `lags`
    tokens before. So the slot can go on from any of those."""
    firsts, leaders = np.cumsum(counts) - counts, np.flatnonzero(depths == 0)
    lengths = np.zeros_like(counts)
    lengths[leaders] = np.add.reduceat(counts, leaders)
    runs = np.column_stack((firsts, slots, lengths, np.where(counts > 1, counts - 1, -lags)))
    run = np.repeat(np.arange(len(counts)), lengths)
    nth = np.arange(len(run)) - firsts[run]
    tokens = np.column_stack((slots[run], nth, lengths[run] - 1 - nth))
    return np.concatenate((runs.ravel(), tokens.ravel()), dtype=np.int32)


class Recur(Protocol):
    """The recurrent layers for one step's tokens, planned once and called by every layer."""

    def __call__(
        self,
        projected: Tensor,
        heads: DeltaHeads,
        weights: DeltaWeights,
        eps: float,
        state: LayerState | None,
    ) -> Tensor:
        """From the projection to the normed and gated output [tokens, value heads * value_dim].

        A token that is not live changes no state. Without `state`, runs start at position 0.
        """

    def mamba(
        self,
        projected: Tensor,
        heads: MambaHeads,
        weights: MambaWeights,
        eps: float,
        state: LayerState | None,
    ) -> Tensor:
        """The same for Mamba2, where a call is for the gated delta net."""
