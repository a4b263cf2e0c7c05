"""One sample being drawn, or one completion being scored."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

Task = TypeVar("Task")
FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class Output:
    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    versions: NDArray[np.int64]

    def after(self, count: int) -> "Output":
        return Output(self.tokens[count:], self.logprobs[count:], self.versions[count:])


NO_OUTPUT = Output(np.empty(0, np.int32), np.empty(0, np.float32), np.empty(0, np.int64))


@dataclass(frozen=True)
class Ending:
    reason: FinishReason
    stop: int | str | None = None
    error: str | None = None


NO_TOKEN_LEFT = Ending(
    "error", error="the logits held NaN or +inf, or no token was left to draw from"
)


@dataclass(eq=False)
class Sequence(Generic[Task]):
    """While it has a row, its newest output is there and `output` lags behind."""

    task: Task  # The caller's own; the scheduler does not look inside.
    prompt: NDArray[np.int32]
    max_tokens: int = 0
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop_text: Callable[[NDArray[np.int32]], str | None] | None = None
    given: NDArray[np.int32] | None = None  # A completion to score, instead of drawing one.
    salt: Callable[[], bytes] = bytes  # KV is shared only under equal salts. Fixed while it runs.

    output: Output = NO_OUTPUT
    ending: Ending | None = None
    cached_tokens: int | None = None
    row: int | None = None

    def tokens(self) -> NDArray[np.int32]:
        """Every token that is known when the sequence is admitted."""
        return np.concatenate(
            (self.prompt, self.output.tokens if self.given is None else self.given)
        )
