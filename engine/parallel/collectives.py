"""Moves bytes between ranks: over gloo on CPUs, and over NCCL on GPUs. No rank ever adds."""

import ctypes
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._C._distributed_c10d import FileStore

from rollout.engine.parallel.connection import TIMEOUT_SECONDS
from rollout.errors import EngineStateError
from rollout.weights.transfer.transports import communicator as nccl
from rollout.weights.transfer.transports.gloo import open_group

_GLOO_SECONDS = TIMEOUT_SECONDS + 10  # Nothing else ends a wait for a frozen rank that lives on.


class Collectives(Protocol):
    """The tensors are flat uint8. On a GPU the work is queued on the current stream."""

    def broadcast(self, data: Tensor, root: int) -> None: ...
    def all_gather(self, own: Tensor, every: Tensor) -> None: ...
    def abort(self) -> None:
        """Ends the waits for other ranks. It may not return while a graph holds a collective."""


def new_store(device: torch.device, file: str) -> str:
    """What every rank needs for `joiner`. `file` is one that they can all create and write."""
    if device.type == "cpu":
        return file
    with torch.cuda.device(device):
        return nccl.new_unique_id().hex()


def joiner(device: torch.device) -> Callable[[str, int, int, torch.device], Collectives]:
    return _Gloo if device.type == "cpu" else _Nccl


class _Gloo:
    def __init__(self, store: str, rank: int, size: int, device: torch.device) -> None:
        self._group: Any = open_group(
            FileStore(store, size), rank, size, "127.0.0.1", _GLOO_SECONDS
        )

    def broadcast(self, data: Tensor, root: int) -> None:
        self._group.broadcast(data, root).wait()

    def all_gather(self, own: Tensor, every: Tensor) -> None:
        self._group._allgather_base(every, own).wait()

    def abort(self) -> None:
        """Its connections close with it, which fails the neighbours' waits."""
        self._group = None


class _Nccl:
    """Not torch's process group, whose watchdog would end the trainer's process with a rank's.

    The communicator is a blocking one, so that a call is on the stream, or in the graph, when it
    returns. NCCL promises an abort only for the other kind, but torch's watchdog relies on it too.
    """

    def __init__(self, store: str, rank: int, size: int, device: torch.device) -> None:
        self._library, self._device = nccl.load(), device
        self._handle, self._calling = ctypes.c_void_p(), threading.Lock()
        unique_id = nccl.UniqueId.from_buffer_copy(bytes.fromhex(store))
        with torch.cuda.device(device):
            every = torch.empty(size, 256, dtype=torch.uint8, device=device)
            status = self._library.ncclCommInitRank(
                ctypes.byref(self._handle), size, unique_id, rank
            )
            nccl.check(self._library, status)
            self.all_gather(every[rank], every)  # It takes the memory for its buffers only now.
            torch.cuda.current_stream().synchronize()

    def broadcast(self, data: Tensor, root: int) -> None:
        self._call("ncclBroadcast", data, data, root)

    def all_gather(self, own: Tensor, every: Tensor) -> None:
        self._call("ncclAllGather", own, every)

    def abort(self) -> None:
        is_free = self._calling.acquire(timeout=2)  # If not, the call is waiting for this.
        handle, self._handle = self._handle, ctypes.c_void_p()
        if is_free:
            self._calling.release()
        if handle:
            with torch.cuda.device(self._device):
                self._library.ncclCommAbort(handle)

    def _call(self, name: str, source: Tensor, target: Tensor, *root: int) -> None:
        buffers = ctypes.c_void_p(source.data_ptr()), ctypes.c_void_p(target.data_ptr())
        stream = ctypes.c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
        with self._calling, torch.cuda.device(self._device):
            if not self._handle:
                raise EngineStateError("the TP group is broken")
            status = getattr(self._library, name)(
                *buffers, ctypes.c_size_t(len(source)), nccl.UINT8, *root, self._handle, stream
            )
        nccl.check(self._library, status)
