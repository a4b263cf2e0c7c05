"""One sample being drawn or one completion being scored, from its submission to its result."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # These load torch, which the scheduler does not need.
    from rollout.engine.adapters import Adapter
    from rollout.sampling.grammar import Grammar
    from rollout.sampling.params import SamplingParams
    from rollout.sampling.stop import StopStrings
    from rollout.sampling.thinking import Thinking

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class Ending:
    reason: FinishReason
    stop: int | str | None = None
    error: str | None = None


NO_TOKEN_LEFT = Ending(
    "error", error="the logits held NaN or +inf, or no token was left to draw from"
)


@dataclass(slots=True)
class _Column:
    data: bytearray  # Not a list, which would give the garbage collector an object per token.
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # Of one entry.
    reported: int = 0  # Bytes.


class Output:
    """All that a sequence has produced, as columns under the names of a `Rollout`'s fields.

    Most have an entry for each token. A column exists once something has been appended to it.
    """

    def __init__(self) -> None:
        self._columns: dict[str, _Column] = {}

    def __len__(self) -> int:
        column = self._columns.get("token_ids")
        return len(column.data) // column.dtype.itemsize if column else 0

    def __getitem__(self, name: str) -> NDArray[Any]:
        if (column := self._columns.get(name)) is None:
            return np.empty(0, np.int32)
        return np.frombuffer(column.data.copy(), column.dtype).reshape(-1, *column.shape)

    def append(self, **entries: NDArray[Any]) -> None:
        for name, values in entries.items():
            if name not in self._columns:
                self._columns[name] = _Column(bytearray(), values.dtype, values.shape[1:])
            self._columns[name].data += values.tobytes()

    def extend(self, more: "Output") -> None:
        self.append(**{name: more[name] for name in more._columns})

    def take_news(self) -> "Output":
        """What has been appended since the last call."""
        news = Output()
        for name, column in self._columns.items():
            news._columns[name] = _Column(
                column.data[column.reported :], column.dtype, column.shape
            )
            column.reported = len(column.data)
        return news


class Listener(Protocol):
    """Called on the engine's thread. A sequence gets `ended` or `failed` once."""

    def progressed(self, sequence: "Sequence") -> None:
        """Only if it `is_streamed`."""

    def ended(self, sequence: "Sequence") -> None: ...

    def failed(self, sequence: "Sequence", error: BaseException) -> None: ...


@dataclass(slots=True)
class Clock:
    """The moments of a sequence's life, by `time.monotonic`."""

    submitted: float = field(default_factory=time.monotonic)
    started: float | None = None
    first_token: float | None = None
    ended: float = 0.0
    preemptions: int = 0

    def moments(self) -> tuple[float, float, float, float]:
        """One that it never reached counts as its end."""
        return (
            self.submitted,
            self.started or self.ended,
            self.first_token or self.ended,
            self.ended,
        )


class Rank(NamedTuple):
    """The least runs first, and is preempted last."""

    priority: int = 0
    episode: int = 0  # The arrival of its episode's first turn.
    arrival: int = 0


@dataclass(eq=False, slots=True)
class Sequence:
    prompt: NDArray[np.int32]
    params: "SamplingParams"
    listener: Listener = field(init=False)
    completion: NDArray[np.int32] | None = None  # To score, instead of drawing one.
    is_awaited: bool = False  # Whether a caller is blocked until it ends.

    # What `params` come to for this sample, under this engine's vocabulary and limits.
    seed: int = 0
    sample_index: int = 0
    max_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    stop_strings: "StopStrings | None" = None
    logit_bias: tuple[tuple[int, float], ...] = ()
    thinking: "Thinking | None" = None
    grammar: "Grammar | None" = None
    adapter: "Adapter | None" = None

    # Its progress. While it has a row, its newest tokens are there and not yet in `output`.
    output: Output = field(init=False, default_factory=Output)
    is_streamed: bool = False
    rank: Rank = field(default_factory=Rank)
    clock: Clock = field(init=False, default_factory=Clock)
    had_cached: int = 0  # Tokens whose KV was there, and is unless others have taken its pages.
    row: int | None = None
    cached_tokens: int | None = None
    ending: Ending | None = None

    @property
    def cache_salt(self) -> bytes:
        """KV is shared only under equal salts. It does not change while the sequence has a row."""
        return self.adapter.load.to_bytes(8) if self.adapter else b""

    def token_ids(self) -> NDArray[np.int32]:
        """The prompt, and then the completion or the output."""
        rest = self.output["token_ids"] if self.completion is None else self.completion
        return np.concatenate((self.prompt, rest))
