"""Buckets that the sender and its engines all map, on one GPU. Nothing travels."""

from typing import Any

import torch
from torch import Tensor

from rollout.kernels.cuda import driver
from rollout.weights.transfer.transports.base import SLOTS, Setup


class Producer:
    def __init__(self, setup: Setup) -> None:
        self._device = setup.device
        size = SLOTS * setup.bucket_bytes
        # Not from torch, whose allocator may use memory that cannot be exported this way.
        with driver.context_of(self._device):
            self._address = int(driver.call("cuMemAlloc", size))
            handle = driver.call("cuIpcGetMemHandle", self._address)
        self._buckets = driver.bytes_at(self._address, size, self._device).view(SLOTS, -1)
        self.rendezvous: dict[str, Any] = {"handle": driver.handle_bytes(handle).hex()}

    def join(self) -> None:
        """There is no group."""

    def claim(self, slot: int) -> Tensor:
        """An engine that has answered for one bucket has finished with the one before."""
        return self._buckets[slot]

    def seal(self) -> None:
        torch.cuda.current_stream(self._device).synchronize()

    def send(self, slot: int, size: int) -> None:
        """The engines read it where it is."""

    def close(self) -> None:
        with driver.context_of(self._device):
            driver.call("cuMemFree", self._address)


class Consumer:
    def __init__(self, setup: Setup, rendezvous: dict[str, Any]) -> None:
        self._device = setup.device
        cuda = driver.bindings()
        handle = cuda.CUipcMemHandle()
        driver.handle_bytes(handle)[:] = bytes.fromhex(rendezvous["handle"])
        flag = cuda.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        with driver.context_of(self._device):
            self._address = int(driver.call("cuIpcOpenMemHandle", handle, flag))
        size = SLOTS * setup.bucket_bytes
        self._buckets = driver.bytes_at(self._address, size, self._device).view(SLOTS, -1)

    def receive(self, slot: int, size: int) -> Tensor:
        return self._buckets[slot, :size]

    def close(self) -> None:
        with driver.context_of(self._device):
            driver.call("cuIpcCloseMemHandle", self._address)
