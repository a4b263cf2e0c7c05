"""A rank in the process group over which a trainer, its rank 0, broadcasts weights.

Torch's `ProcessGroupNCCL` ends the whole process when a rank dies. So this end is the library's
own communicator, made from the id that the trainer's `ProcessGroupNCCL` leaves in the store.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import PrefixStore, Store, TCPStore

from rollout import RequestError, TransferError
from rollout.engine.options import resolve_device
from rollout.kernels.cuda.nccl import NonblockingCommunicator
from rollout.server.settings import Settings
from rollout.server.sglang.bodies import Bucket, Join
from rollout.threads import in_background
from rollout.weights.transfer.transports.base import Setup
from rollout.weights.transfer.transports.nccl import communicator

T = TypeVar("T")
_NCCL_ID_KEY = "0"  # A group numbers its communicators.


class Group:
    def __init__(self, join: Join, settings: Settings) -> None:
        if not 0 < join.rank_offset < join.world_size:
            raise RequestError("rank_offset must be above 0, the trainer's, and below world_size")
        device = resolve_device(settings.device if join.backend == "nccl" else "cpu")
        if join.backend == "nccl" and device.type != "cuda":
            raise RequestError('backend "nccl" needs a server on a GPU; use "gloo"')
        self._name = join.group_name
        self._setup = Setup(
            rank=join.rank_offset,
            world=join.world_size,
            bucket_bytes=0,
            timeout=settings.transfer_timeout,
            device=device,
            remote_host=join.master_address.strip("[]"),
            check_remote=lambda: None,
        )
        self._gloo: Any = None
        self._nccl: NonblockingCommunicator | None = None
        with self._blaming_the_trainer("joining"):
            self._store: Store | None = self._in_time(lambda: self._connect(join.master_port))

    def receive(self, bucket: Bucket) -> list[tuple[str, Tensor]]:
        if not len(bucket.names) == len(bucket.dtypes) == len(bucket.shapes) > 0:
            raise RequestError("names, dtypes and shapes must have one length, of at least 1")
        specs = list(zip(map(_dtype, bucket.dtypes), bucket.shapes, strict=True))
        sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in specs]
        is_flat = bucket.load_format == "flattened_bucket"
        buffers = [self._allocate(size) for size in ([sum(sizes)] if is_flat else sizes)]
        with self._blaming_the_trainer("a broadcast in"):
            for buffer in buffers:
                self._broadcast(buffer)
        parts = buffers[0].split(sizes) if is_flat else buffers
        tensors = [_typed(part, *spec) for part, spec in zip(parts, specs, strict=True)]
        return list(zip(bucket.names, tensors, strict=True))

    def close(self) -> None:
        if self._nccl is not None:
            self._nccl.abort()
        self._gloo = self._nccl = self._store = None

    def _connect(self, port: int) -> Store:
        setup = self._setup
        timeout = timedelta(seconds=setup.timeout)
        store: Store = TCPStore(setup.remote_host, port, setup.world, timeout=timeout)
        # The trainer adds the first prefix, and torch's `_new_process_group_helper` the others.
        for prefix in (self._name, f"{self._name}/", f"{setup.device.type}/"):
            store = PrefixStore(prefix, store)
        if setup.device.type == "cpu":
            self._gloo = torch.distributed.ProcessGroupGloo(store, setup.rank, setup.world, timeout)
        return store

    def _allocate(self, size: int) -> Tensor:
        try:
            return torch.empty(size, dtype=torch.uint8, device=self._setup.device)
        except (RuntimeError, TypeError) as error:
            raise RequestError(f"no room for {size} bytes; send smaller buckets") from error

    def _broadcast(self, buffer: Tensor) -> None:
        if self._gloo is not None:
            end = buffer[-2:].fill_(0xFF)  # A NaN. Gloo would not tell of a short broadcast.
            self._gloo.broadcast(buffer, 0).wait()
            if (end == 0xFF).all():
                raise TransferError("fewer bytes came than shapes and dtypes say, or NaN did")
            return
        if self._nccl is None:  # The trainer makes its own only at its first broadcast.
            store = self._store
            assert store is not None
            self._nccl = communicator(self._setup, self._in_time(lambda: store.get(_NCCL_ID_KEY)))
        self._nccl.broadcast(buffer)()

    def _in_time(self, call: Callable[[], T]) -> T:
        """A store's own timeout does not hold when the process that hosts it hangs."""
        return in_background(call).result(self._setup.timeout)

    @contextmanager
    def _blaming_the_trainer(self, action: str) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError, TimeoutError) as error:
            self.close()  # Before the buffers go, as a broadcast may be waiting to write them.
            cause = str(error).partition("\n")[0] or f"no answer in {self._setup.timeout:g} s"
            raise TransferError(f"{action} group {self._name!r} failed: {cause}") from error


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise RequestError(f"dtypes has {name!r}, which is not one of torch's")
    return dtype


def _typed(data: Tensor, dtype: torch.dtype, shape: list[int]) -> Tensor:
    """A flattened bucket has no padding, so a tensor may begin at any byte."""
    is_aligned = data.storage_offset() % dtype.itemsize == 0
    return (data if is_aligned else data.clone()).view(dtype).view(shape)
