"""What the engine attaches to each scheduled sequence: its settings, extras and listener."""

from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rollout.engine.scheduling.plan import Results
from rollout.engine.scheduling.sequence import Output, Sequence
from rollout.sampling.params import ScoringParams
from rollout.sampling.sampler import Draw

Job: TypeAlias = "Sequence[Task]"


class Listener(Protocol):
    """Called on the engine's thread. Each job gets one call of `ended` or of `failed`."""

    def progressed(self, job: Job, news: Output) -> None: ...
    def ended(self, job: Job) -> None: ...
    def failed(self, job: Job, error: BaseException) -> None: ...


@dataclass(eq=False)
class Task:
    settings: Draw | ScoringParams
    listener: Listener
    blocks: bool = False  # Whether a caller is blocked until the job ends.
    streamed: int | None = None  # Tokens given to `progressed`. None if nobody is following.

    # One item per output token, where the settings ask for it.
    top_ids: list[NDArray[np.int32]] = field(default_factory=list)
    top_logprobs: list[NDArray[np.float32]] = field(default_factory=list)
    entropy: list[float] = field(default_factory=list)

    @property
    def top_count(self) -> int:
        settings = self.settings
        return (settings.params if isinstance(settings, Draw) else settings).top_logprobs

    def append_top(self, ids: NDArray[np.int32], logprobs: NDArray[np.float32]) -> None:
        if count := self.top_count:
            self.top_ids.append(ids[:count])
            self.top_logprobs.append(logprobs[:count])

    def record(self, index: int, results: Results) -> None:
        """Keeps the extras of scored tokens from `index` on, replacing any from an earlier try."""
        if count := self.top_count:
            self.top_ids[index:] = results.ids[:, 1 : 1 + count].copy()
            self.top_logprobs[index:] = results.logprobs[:, 1 : 1 + count].copy()
        if results.entropy is not None:
            self.entropy[index:] = results.entropy.tolist()
