"""A rank in a group over which a trainer broadcasts weights: what both dialects' groups share.

Torch's `ProcessGroupNCCL` ends the whole process when a rank dies. So this end is the library's
own communicator, made from the id that the trainer leaves in its store.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Annotated, NamedTuple, TypeVar

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor
from torch.distributed import Store, TCPStore

from rollout import RequestError, TransferError
from rollout.engine.options import resolve_device
from rollout.kernels.cuda.nccl import NonblockingCommunicator
from rollout.server.settings import Settings
from rollout.server.wire import Body, Count, as_number
from rollout.threads import in_background
from rollout.weights.transfer.transports.base import Setup
from rollout.weights.transfer.transports.nccl import communicator

T = TypeVar("T")
_Shape = Annotated[list[Annotated[int, Field(gt=0)]], Field(max_length=8)]
Shapes = Annotated[list[_Shape], Field(fail_fast=True)]


class Rendezvous(Body):
    master_address: str
    master_port: Annotated[int, BeforeValidator(as_number), Field(gt=0, lt=2**16)]
    rank_offset: Count
    world_size: Count


class TensorSpec(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def named(self, data: Tensor) -> tuple[str, Tensor]:
        """Bytes that were sent without padding may begin anywhere."""
        is_aligned = data.storage_offset() % self.dtype.itemsize == 0
        return self.name, (data if is_aligned else data.clone()).view(self.dtype).view(self.shape)


def tensor_specs(names: list[str], dtypes: list[str], shapes: list[list[int]]) -> list[TensorSpec]:
    if not len(names) == len(dtypes) == len(shapes) > 0:
        raise RequestError("names, dtypes and shapes must have one length, of at least 1")
    return list(map(TensorSpec, names, map(_dtype, dtypes), map(tuple, shapes)))


def nccl_device(settings: Settings, advice: str) -> torch.device:
    if (device := resolve_device(settings.device)).type != "cuda":
        raise RequestError(f'backend "nccl" needs a server on a GPU; {advice}')
    return device


class Group:
    def __init__(self, name: str, join: Rendezvous, device: torch.device, timeout: float) -> None:
        if not 0 < join.rank_offset < join.world_size:
            raise RequestError("rank_offset must be above 0, the trainer's, and below world_size")
        self._name, self._port = name, join.master_port
        self._setup = Setup(
            rank=join.rank_offset,
            world=join.world_size,
            bucket_bytes=0,
            timeout=timeout,
            device=device,
            remote_host=join.master_address.strip("[]"),
            check_remote=lambda: None,
        )
        self._nccl: NonblockingCommunicator | None = None

    def close(self) -> None:
        nccl, self._nccl = self._nccl, None
        if nccl is not None:
            nccl.abort()

    def _open_store(self) -> Store:
        setup = self._setup
        timeout = timedelta(seconds=setup.timeout)
        return TCPStore(setup.remote_host, self._port, setup.world, timeout=timeout)

    def _open_nccl(self, unique_id: bytes) -> NonblockingCommunicator:
        self._nccl = communicator(self._setup, unique_id)
        return self._nccl

    def _allocate(self, size: int) -> Tensor:
        try:
            return torch.empty(size, dtype=torch.uint8, device=self._setup.device)
        except (RuntimeError, TypeError) as error:
            raise RequestError(f"no room for {size} bytes; send smaller buckets") from error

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
        raise RequestError(f"the dtypes have {name!r}, which is not one of torch's")
    return dtype
