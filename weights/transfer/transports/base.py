"""What a transport supplies. The sender is rank 0, and its engines are ranks 1 and up."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from rollout.errors import TransferError

SLOTS = 2
"""The sender fills one bucket while the other travels."""


@dataclass(frozen=True)
class Setup:
    rank: int
    world: int
    bucket_bytes: int
    timeout: float
    device: torch.device
    remote_host: str  # Where the other end of the control channel is.
    check_remote: Callable[[], None]  # Raises if the other end is known to be gone.

    def new_buckets(self, count: int, device: torch.device | str) -> Tensor:
        with torch.inference_mode(False):  # They outlive the caller's mode.
            return torch.empty(count, self.bucket_bytes, dtype=torch.uint8, device=device)

    def wait_until(self, is_done: Callable[[], bool], what: str) -> None:
        start = time.monotonic()
        while not is_done():
            if (waited := time.monotonic() - start) > self.timeout:
                raise TransferError(f"{what} did not finish within {self.timeout:g} s")
            self.check_remote()
            time.sleep(min(waited / 10, 0.01))


class Producer(Protocol):
    """The sender's end. For each bucket: `claim`, fill, `seal`, tell the engines, `send`."""

    rendezvous: dict[str, Any]  # What a consumer needs, as JSON.

    def join(self) -> None:
        """Called while the engines open their consumers."""

    def claim(self, slot: int) -> Tensor:
        """Returns the slot's bytes once its last contents have left."""

    def seal(self) -> None: ...
    def send(self, slot: int, size: int) -> None: ...
    def close(self) -> None: ...


class Consumer(Protocol):
    def receive(self, slot: int, size: int) -> Tensor:
        """The bytes are valid until the engine answers the sender's next message."""

    def close(self) -> None: ...
