"""The budget on a model's reasoning."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Thinking:
    """A sample's state is the number of tokens in its open reasoning, or None if none is open.

    Reasoning in the prompt counts too, so a rollout that is resubmitted is cut at the same token.
    """

    budget: int
    opening: int | None  # None if the reasoning begins with the output.
    closing: int

    def after_prompt(self, prompt: NDArray[np.int32]) -> int | None:
        if self.opening is None:
            return 0
        unclosed = prompt[np.flatnonzero(prompt == self.closing).max(initial=-1) + 1 :]
        openings = np.flatnonzero(unclosed == self.opening)
        return len(unclosed) - 1 - int(openings[0]) if len(openings) else None

    def after(self, spent: int | None, token: int) -> int | None:
        if spent is None:
            return 0 if token == self.opening else None
        return None if token == self.closing else spent + 1

    def forces(self, spent: int | None) -> bool:
        return spent is not None and spent >= self.budget

    def forced(self, prompt: NDArray[np.int32], output: Iterable[int]) -> list[bool]:
        """Which tokens of an output were forced."""
        spent, marks = self.after_prompt(prompt), []
        for token in output:
            marks.append(self.forces(spent))
            spent = self.after(spent, token)
        return marks
