"""What passes from the scheduler to the model runner."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rollout.engine.sequence import Sequence

LAST_DRAWN = -1
"""Stands for the token that the row drew in an earlier step, which the host has not seen yet."""

NO_LORA = -1

Arrival = tuple[int, Sequence, NDArray[np.int32]]
"""A row, the sequence that has just been admitted to it, and that sequence's tokens so far."""


@dataclass(frozen=True)
class ScoredRun:
    """The logits of an entry's last `len(targets)` tokens, each scored at the token after it."""

    entry: int
    sequence: Sequence
    targets: NDArray[np.int32]


@dataclass(frozen=True)
class Plan:
    """One step. Entry `i` computes `counts[i]` tokens of row `rows[i]` from position `starts[i]`.

    Entries of one token come first.
    """

    rows: NDArray[np.int64]
    epochs: NDArray[np.int64]  # Tell whether a row still holds the same admission at commit.
    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    depths: NDArray[np.int64]  # 0, or for a drafted token its place in its row's draft, from 1.
    lora_slots: NDArray[np.int64]
    block_tables: NDArray[np.int32]  # [cache groups, entries, tiles]
    token_ids: NDArray[np.int32]  # Every entry's tokens, end to end.
    drawing: NDArray[np.int64]  # The entries whose last token's logits are sampled.
    # For each of those: of how many tokens before the drawn one the MoE's experts are reported.
    expert_counts: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    scoring: tuple[ScoredRun, ...] = ()
    admitted: tuple[Arrival, ...] = ()
    copies: tuple[tuple[int, int], ...] = ()  # Pages to copy first, in order: (from, to).

    @property
    def ends(self) -> NDArray[np.int64]:
        return self.starts + self.counts

    @property
    def only_decodes(self) -> bool:
        return len(self.drawing) == len(self.token_ids) and not self.admitted

    @property
    def has_drafts(self) -> bool:
        return bool(self.depths.any())

    def new_samples(self) -> list[Arrival]:
        """Those admitted to draw, rather than to be scored."""
        return [each for each in self.admitted if each[1].completion is None]
