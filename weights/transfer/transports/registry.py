"""The transports by name."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from rollout.weights.transfer.transports import gloo, ipc, nccl
from rollout.weights.transfer.transports.base import Inlet, Outlet, Setup


class Transport(NamedTuple):
    outlet: Callable[[Setup], Outlet]
    inlet: Callable[[Setup, dict[str, Any]], Inlet]
    needs_gpu: bool
    shares_memory: bool = False  # The engines map the sender's buckets, until they leave or die.


TRANSPORTS: Mapping[str, Transport] = MappingProxyType(
    {
        "nccl": Transport(nccl.Outlet, nccl.Inlet, needs_gpu=True),
        "ipc": Transport(ipc.Outlet, ipc.Inlet, needs_gpu=True, shares_memory=True),
        "gloo": Transport(gloo.Outlet, gloo.Inlet, needs_gpu=False),
    }
)
