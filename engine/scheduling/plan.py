"""What passes between the scheduler and the worker."""

from dataclasses import dataclass
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from rollout.engine.sequence import Sequence, Task

LAST_DRAWN = -1
"""Stands for the token that the row drew in an earlier step, which the host has not seen yet."""


@dataclass(frozen=True)
class Plan(Generic[Task]):
    """One step. Entry `i` computes `counts[i]` tokens of row `rows[i]` from position `starts[i]`.

    Entries of one token come first.
    """

    rows: NDArray[np.int64]
    tickets: NDArray[np.int64]  # Tell whether a row still holds the same admission at commit.
    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    depths: NDArray[np.int64]  # 0, or for a drafted token its place in its row's draft, from 1.
    pages: NDArray[np.int32]  # [entries, tiles]
    tokens: NDArray[np.int32]  # Every entry's tokens, end to end.
    drawing: NDArray[np.int64]  # The entries whose last token's logits are sampled.
    scoring: tuple["ScoredRun[Task]", ...] = ()
    admitted: tuple[tuple[int, Sequence[Task], NDArray[np.int32]], ...] = ()  # With their tokens.
    copies: tuple[tuple[int, int], ...] = ()  # Pages to copy first, in order: (from, to).

    @property
    def ends(self) -> NDArray[np.int64]:
        return self.starts + self.counts

    @property
    def only_decodes(self) -> bool:
        return len(self.drawing) == len(self.tokens) and not self.admitted

    @property
    def has_drafts(self) -> bool:
        return bool(self.depths.any())


@dataclass(frozen=True)
class ScoredRun(Generic[Task]):
    """The logits of an entry's last `len(targets)` tokens, each scored at the token after it."""

    entry: int
    sequence: Sequence[Task]
    offset: int  # Of the first target, within the completion.
    targets: NDArray[np.int32]
