"""The transports by name."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from rollout.weights.transfer.transports import gloo, ipc, nccl
from rollout.weights.transfer.transports.base import Consumer, Producer, Setup


class Transport(NamedTuple):
    producer: Callable[[Setup], Producer]
    consumer: Callable[[Setup, dict[str, Any]], Consumer]
    needs_gpu: bool
    shares_memory: bool = False  # The engines map the sender's buckets, until they leave or die.


TRANSPORTS: Mapping[str, Transport] = MappingProxyType(
    {
        "nccl": Transport(nccl.Producer, nccl.Consumer, needs_gpu=True),
        "ipc": Transport(ipc.Producer, ipc.Consumer, needs_gpu=True, shares_memory=True),
        "gloo": Transport(gloo.Producer, gloo.Consumer, needs_gpu=False),
    }
)
