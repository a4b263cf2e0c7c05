"""Moves bytes between ranks: over gloo on CPUs, and over NCCL on GPUs. No rank ever adds."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import FileStore

from rollout.kernels.cuda import nccl
from rollout.weights.transfer.transports.gloo import open_group

TIMEOUT_SECONDS = 120  # A rank that is silent for so long counts as frozen.
_GLOO_SECONDS = TIMEOUT_SECONDS + 10  # Nothing else ends a wait for a frozen rank that lives on.


class Gloo:
    """Has the calls of a `BlockingCommunicator`. The tensors are flat uint8."""

    def __init__(self, file: str, rank: int, size: int) -> None:
        self._group: Any = open_group(FileStore(file, size), rank, size, "127.0.0.1", _GLOO_SECONDS)

    def broadcast(self, data: Tensor, root: int) -> None:
        self._group.broadcast(data, root).wait()

    def all_gather(self, own: Tensor, every: Tensor) -> None:
        self._group.allgather([every.chunk(self._group.size())], [own]).wait()

    def abort(self) -> None:
        """Its connections close with it, which fails the neighbours' waits."""
        self._group = None


Collectives = Gloo | nccl.BlockingCommunicator


def new_unique_id(device: torch.device, file: str) -> str:
    """What every rank needs for `connect`. `file` is one that they can all create and write."""
    return file if device.type == "cpu" else nccl.new_unique_id(device).hex()


def connect(unique_id: str, rank: int, size: int, device: torch.device) -> Collectives:
    if device.type == "cpu":
        return Gloo(unique_id, rank, size)
    return nccl.BlockingCommunicator(bytes.fromhex(unique_id), rank, size, device)
