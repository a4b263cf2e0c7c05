"""What passes between the pool and a replica."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.engine.sequence import Clock, Ending, Output, Rank
from rollout.sampling.params import SamplingParams


@dataclass(frozen=True)
class EngineSpec:
    """An engine without its weights. A replica needs none of the model's files."""

    config: Any
    tokenizer: Any
    end_ids: tuple[int, ...]
    options: dict[str, Any]
    secret: str


@dataclass(frozen=True)
class ReplicaInfo:
    """An engine that has started."""

    address: str  # Where it takes weights.
    gpu: str | None  # Its UUID.
    fingerprint: str
    max_model_len: int
    kv_tokens: int


class Work(NamedTuple):
    """A `Sequence`, without what each engine derives from its settings."""

    key: int
    prompt: NDArray[np.int32]
    params: SamplingParams
    completion: NDArray[np.int32] | None
    seed: int
    sample_index: int
    max_tokens: int
    output: Output  # It goes on from here, as a sample that was preempted does.
    is_streamed: bool
    rank: Rank


class Piece(NamedTuple):
    """What a sequence has gained since its last piece."""

    key: int
    output: Output
    cached_tokens: int | None
    ending: Ending | None
    clock: Clock | None = None  # With an ending. Only its differences mean anything elsewhere.


class Reply(NamedTuple):
    """The answer to the oldest call that awaits one."""

    value: Any
    error: Exception | None = None


class Stats(NamedTuple):
    values: dict[str, int]


class Breakdown(NamedTuple):
    """The replica cannot be trusted any more."""

    cause: str


Event = Piece | Reply | Stats | Breakdown
