"""Broadcasts between GPUs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rollout.kernels.cuda.nccl import NonblockingCommunicator, new_unique_id
from rollout.weights.transfer.transports.base import SLOTS, Setup


def communicator(setup: Setup, unique_id: bytes) -> NonblockingCommunicator:
    return NonblockingCommunicator(
        unique_id, setup.rank, setup.world, setup.device, setup.wait_until
    )


class Producer:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._buckets = setup.new_buckets(SLOTS, setup.device)
        self._sending: dict[int, Callable[[], None]] = {}
        self._communicator: NonblockingCommunicator | None = None
        self.rendezvous: dict[str, Any] = {"id": new_unique_id(setup.device).hex()}

    def join(self) -> None:
        self._communicator = communicator(self._setup, bytes.fromhex(self.rendezvous["id"]))

    def claim(self, slot: int) -> Tensor:
        if slot in self._sending:
            self._sending.pop(slot)()
        return self._buckets[slot]

    def seal(self) -> None:
        """The broadcast waits for the current stream by itself."""

    def send(self, slot: int, size: int) -> None:
        assert self._communicator is not None
        self._sending[slot] = self._communicator.broadcast(self._buckets[slot, :size])

    def close(self) -> None:
        if self._communicator is not None:
            self._communicator.abort()


class Consumer:
    def __init__(self, setup: Setup, rendezvous: dict[str, Any]) -> None:
        self._bucket = setup.new_buckets(1, setup.device)[0]
        self._communicator = communicator(setup, bytes.fromhex(rendezvous["id"]))

    def receive(self, slot: int, size: int) -> Tensor:
        self._communicator.broadcast(self._bucket[:size])()
        return self._bucket[:size]

    def close(self) -> None:
        self._communicator.abort()
