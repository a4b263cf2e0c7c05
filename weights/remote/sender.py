"""The `WeightSender`."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Literal, Self

import torch

from rollout import checks
from rollout.errors import TransferError
from rollout.weights.remote.options import link_options
from rollout.weights.sources import Source, join_gathers, read_source
from rollout.weights.update import UpdateOptions

if TYPE_CHECKING:
    from rollout.weights.remote.link import Link


class WeightSender:
    """Sends weights to engines in other processes, and pauses, resumes, sleeps and wakes them.

    After a `TransferError`, the next call connects afresh.

    Args:
        addresses: What each engine's `listen()` returned. When a model is sharded, every rank
            calls `send`, and all ranks but one have no addresses: they only join the gathers.
        transport: "nccl" between GPUs, "ipc" on one GPU, "gloo" through host memory.
        device: The GPU that the buckets are on. By default, the current one.
        bucket_bytes: The sender holds two buckets, and an engine at most one.
        timeout: The seconds that either side waits for the other's next move.
        secret: As given to `listen()`. Needed for any address but a loopback one.
    """

    def __init__(
        self,
        addresses: str | Iterable[str],
        *,
        transport: Literal["nccl", "ipc", "gloo"] = "nccl",
        device: torch.device | str | int | None = None,
        bucket_bytes: int = 256 << 20,
        timeout: float = 120.0,
        secret: str | None = None,
    ) -> None:
        addresses = [addresses] if isinstance(addresses, str) else list(addresses)
        self._options = link_options(addresses, transport, device, bucket_bytes, timeout, secret)
        self._turn = threading.RLock()
        self._version = 0
        self._closed = False
        self._link: Link | None = None
        self._connect()

    def send(
        self,
        source: Source,
        *,
        version: int | None = None,
        partial: bool = False,
        in_flight: Literal["recompute", "keep_kv"] = "recompute",
    ) -> int:
        """Like `Engine.update_weights`. Returns once every engine serves the same new version."""
        options = UpdateOptions(version, partial, in_flight)
        entries = read_source(source)
        unread = iter(entries)
        try:
            with torch.no_grad(), self._connected() as link:
                if link is None:
                    self._version = self._version + 1 if version is None else version
                else:
                    try:
                        new_version = link.begin(entries, options)
                        link.transfer(unread, new_version)
                    except BaseException as error:
                        link.cancel(error)
                        raise
                    self._version = new_version
        except Exception:
            with suppress(Exception):
                join_gathers(unread)  # The other ranks do not know of the failure.
            raise
        join_gathers(unread)
        return self._version

    def pause(self, mode: Literal["keep", "wait", "abort"] = "keep") -> None:
        self._call("pause", checks.choice("mode", mode, ("keep", "wait", "abort")))

    def resume(self) -> None:
        self._call("resume")

    def sleep(self, level: Literal[1, 2] = 1) -> None:
        self._call("sleep", checks.integer("level", level))

    def wake(self, *tags: Literal["weights", "kv_cache"]) -> None:
        self._call("wake", *(checks.choice("a tag", tag, ("weights", "kv_cache")) for tag in tags))

    def close(self) -> None:
        with self._turn:
            self._closed = True
            self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: str, *arguments: object) -> None:
        with self._connected() as link:
            if link is not None:
                link.peers.ask({"op": "call", "method": method, "arguments": arguments})

    @contextmanager
    def _connected(self) -> Iterator["Link | None"]:
        """Gives None if there are no addresses. Drops a link that may be out of step."""
        with self._turn:
            if self._closed:
                raise TransferError("the sender is closed: create a new WeightSender")
            self._connect()
            try:
                yield self._link
            except BaseException as error:
                if self._link and (isinstance(error, TransferError) or self._link.in_transfer):
                    self._disconnect()
                raise

    def _connect(self) -> None:
        from rollout.weights.remote.link import Link  # So that `import rollout` loads no ZeroMQ.

        if self._link is None and self._options.addresses:
            self._link = Link(self._options)

    def _disconnect(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()
