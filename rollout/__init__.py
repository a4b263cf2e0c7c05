"""A rollout engine for reinforcement learning, in which every bit of every result is fixed.

The names listed here are the public API, with `rollout.integrations`. The rest is private.
"""

from rollout import spmd, train  # noqa: F401  `spmd` defines the `Engine` for a process group.
from rollout.api import Engine
from rollout.chat.replies import ToolCall
from rollout.conversation import Conversation, Reply
from rollout.errors import (
    EngineStateError,
    ModelError,
    RequestError,
    RolloutError,
    TransferError,
    WeightError,
)
from rollout.pool.api import EnginePool
from rollout.request import Request
from rollout.results import Batch, Delta, Rollout, Score, Timing, Value, to_batch
from rollout.sampling.mask import Mask
from rollout.sampling.params import SamplingParams
from rollout.version import __version__
from rollout.weights.checksums import checksums
from rollout.weights.transfer.sender import WeightSender

__all__ = [
    "Batch",
    "Conversation",
    "Delta",
    "Engine",
    "EnginePool",
    "EngineStateError",
    "Mask",
    "ModelError",
    "Reply",
    "Request",
    "RequestError",
    "Rollout",
    "RolloutError",
    "SamplingParams",
    "Score",
    "Timing",
    "ToolCall",
    "TransferError",
    "Value",
    "WeightError",
    "WeightSender",
    "__version__",
    "checksums",
    "to_batch",
    "train",
]
