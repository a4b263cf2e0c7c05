"""Broadcasts from host memory, over a gloo group that leaves the default process group alone."""

import socket
from datetime import timedelta
from typing import Any

import torch.distributed
from torch import Tensor
from torch.distributed import TCPStore

from rollout.threads import in_background
from rollout.weights.transfer.transports.base import SLOTS, Setup


class Producer:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._buckets = setup.new_buckets(SLOTS, "cpu")
        self._sending: dict[int, Any] = {}
        self._group: Any = None
        # Given no socket, the store would listen on every interface.
        host = _own_address(setup.remote_host)
        listener = socket.create_server((host, 0), family=_family(host))
        port = listener.getsockname()[1]
        self.rendezvous: dict[str, Any] = {"host": host, "port": port}
        self._store: Any = TCPStore(
            host, port, is_master=True, timeout=timedelta(seconds=setup.timeout),
            wait_for_workers=False, master_listen_fd=listener.detach(),
        )  # fmt: skip

    def join(self) -> None:
        self._group = _group(self._store, self._setup)

    def claim(self, slot: int) -> Tensor:
        if slot in self._sending:
            self._sending.pop(slot).wait()
        return self._buckets[slot]

    def seal(self) -> None:
        """Copies to the host are already complete."""

    def send(self, slot: int, size: int) -> None:
        self._sending[slot] = self._group.broadcast(self._buckets[slot, :size], 0)

    def close(self) -> None:
        self._sending.clear()
        self._group = self._store = None


class Consumer:
    def __init__(self, setup: Setup, rendezvous: dict[str, Any]) -> None:
        self._bucket = setup.new_buckets(1, "cpu")[0]
        host, port = rendezvous["host"], rendezvous["port"]
        timeout = timedelta(seconds=setup.timeout)
        # gloo would wait out the timeout for a sender that has left.
        joined = in_background(lambda: _group(TCPStore(host, port, timeout=timeout), setup))
        setup.wait_until(joined.done, "joining the gloo group")
        self._group = joined.result()

    def receive(self, slot: int, size: int) -> Tensor:
        self._group.broadcast(self._bucket[:size], 0).wait()
        return self._bucket[:size]

    def close(self) -> None:
        self._group = None


def _group(store: TCPStore, setup: Setup) -> Any:
    return open_group(
        store, setup.rank, setup.world, _own_address(setup.remote_host), setup.timeout
    )


def open_group(store: Any, rank: int, size: int, own_host: str, timeout: float) -> Any:
    gloo: Any = torch.distributed.ProcessGroupGloo
    options = gloo._Options()  # The only way to choose the interface without the environment.
    options._devices = [gloo.create_device(hostname=own_host)]
    options._timeout = timedelta(seconds=timeout)
    return gloo(store, rank, size, options)


def _own_address(remote_host: str) -> str:
    """The address of the interface that leads to that host. Connecting UDP sends nothing."""
    with socket.socket(_family(remote_host), socket.SOCK_DGRAM) as probe:
        probe.connect((remote_host, 1))
        return str(probe.getsockname()[0])


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
