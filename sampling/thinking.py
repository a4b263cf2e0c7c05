"""The budget on a model's reasoning."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Thinking:
    """A sample's state is the number of tokens in its open reasoning, or None if none is open.

    The prompt and the output follow one rule, so a resubmitted rollout is cut at the same token.
    """

    budget: int
    opening: int | None  # None if the reasoning begins with the output.
    closing: int
    turn_starts: tuple[tuple[int, ...], ...] = ()  # Runs of ids after which no reasoning is open.

    def after_prompt(self, prompt: NDArray[np.int32]) -> int | None:
        if self.opening is None:
            return 0
        turn = prompt[max(_last_end(prompt, run) for run in (*self.turn_starts, (self.closing,))) :]
        openings = np.flatnonzero(turn == self.opening)
        return len(turn) - 1 - int(openings[0]) if len(openings) else None

    def after(self, spent: int | None, tokens: NDArray[np.int32]) -> int | None:
        """The state after the last of a sample's tokens, from the state before it."""
        last = int(tokens[-1])
        if spent is None:
            return 0 if last == self.opening else None
        starts_turn = self.opening is not None and any(
            last == run[-1] and tuple(tokens[-len(run) :].tolist()) == run
            for run in self.turn_starts
        )
        return None if last == self.closing or starts_turn else spent + 1

    def forces(self, spent: int | None) -> bool:
        return spent is not None and spent >= self.budget

    def forced(self, tokens: NDArray[np.int32], prompt_length: int) -> list[bool]:
        """Which tokens after the prompt were forced."""
        spent, marks = self.after_prompt(tokens[:prompt_length]), []
        for length in range(prompt_length + 1, len(tokens) + 1):
            marks.append(self.forces(spent))
            spent = self.after(spent, tokens[:length])
        return marks


def _last_end(tokens: NDArray[np.int32], run: tuple[int, ...]) -> int:
    """The index after the run's last occurrence, or 0."""
    if len(tokens) < len(run):
        return 0
    windows = np.lib.stride_tricks.sliding_window_view(tokens, len(run))
    return int(np.flatnonzero((windows == run).all(1)).max(initial=-len(run))) + len(run)
