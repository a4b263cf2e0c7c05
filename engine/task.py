"""What the engine attaches to each scheduled sequence: its settings, extras and listener."""

from dataclasses import dataclass
from typing import Protocol, TypeAlias

from rollout.engine.adapters import Adapter
from rollout.engine.extras import Extras
from rollout.engine.sequence import Output, Sequence
from rollout.sampling.draw import Draw
from rollout.sampling.params import ScoringParams

Job: TypeAlias = "Sequence[Task]"


class Listener(Protocol):
    """Called on the engine's thread. A job gets `ended`, or `failed` if it or that fails."""

    def progressed(self, job: Job, news: Output) -> None: ...
    def ended(self, job: Job) -> None: ...
    def failed(self, job: Job, error: BaseException) -> None: ...


@dataclass(eq=False)
class Task:
    settings: Draw | ScoringParams
    extras: Extras | None
    adapter: Adapter | None
    listener: Listener
    blocks: bool = False  # Whether a caller is blocked until the job ends.
    streamed: int | None = None  # Tokens given to `progressed`. None if nobody is following.
