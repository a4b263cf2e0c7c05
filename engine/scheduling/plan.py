"""What passes from the scheduler to the model runner."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rollout.engine.sequence import Sequence

NO_LORA = -1

Arrival = tuple[int, Sequence, NDArray[np.int32]]
"""A row, the sequence that has just been admitted to it, and that sequence's tokens so far."""

Copies = tuple[tuple[int, int], ...]
"""To make before a step, in order: (from, to)."""


@dataclass(frozen=True)
class ScoredRun:
    """The logits of an entry's last `len(targets)` tokens, each scored at the token after it."""

    entry: int
    sequence: Sequence
    targets: NDArray[np.int32]


@dataclass(frozen=True)
class Plan:
    """One turn. In its first step, entry `i` computes `counts[i]` tokens of row `rows[i]` from
    position `starts[i]`. Entries of one token come first. In any further step, each entry computes
    the token that it has just drawn.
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
    copies: Copies = ()  # Of pages.
    states: NDArray[np.int64] | None = None  # With recurrent layers: [(slot, lag), entries].
    state_copies: Copies = ()
    steps: int = 1
    horizon: int = 1  # The block tables cover so many steps, of this turn and those that resume it.
    resumes: bool = False  # Whether it goes on from the turn before, which the device still holds.
    # Under a draft head, each entry draws from 1 to `width` tokens a step, and computes none from
    # position `reach` on. Once the turn has ended, it is restated as one that had no drafts.
    width: int = 1
    reach: NDArray[np.int64] | None = None
    taken: NDArray[np.int64] | None = None  # Then: how many of the steps each entry really took.

    @property
    def ends(self) -> NDArray[np.int64]:
        return self.starts + self.counts

    @property
    def only_decodes(self) -> bool:
        return len(self.drawing) == len(self.token_ids) and not self.admitted

    @cached_property
    def has_drafts(self) -> bool:
        return bool(self.depths.any())

    def draws(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The entry and the position of each token that the turn draws, entry by entry."""
        positions = self.ends[self.drawing, None] + np.arange(self.steps)
        return self.drawing.repeat(self.steps), positions.ravel()

    def experts_reported(self) -> NDArray[np.int64]:
        """As `expert_counts`, over all the turn's steps."""
        return self.expert_counts + (self.expert_counts > 0) * (self.steps - 1)

    def new_samples(self) -> list[Arrival]:
        """Those admitted to draw, rather than to be scored."""
        return [each for each in self.admitted if each[1].completion is None]
