"""The `WeightSender`."""

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Literal, Self, TypeVar

import torch

from rollout import checks
from rollout.errors import TransferError
from rollout.weights.sources import Entries, Source, join_gathers, read_source
from rollout.weights.transfer.link import Link
from rollout.weights.transfer.options import LinkOptions
from rollout.weights.update import UpdateOptions

T = TypeVar("T")


class WeightSender:
    """Sends weights to engines in other processes, and pauses, resumes, sleeps and wakes them.

    After a `TransferError`, the next call connects afresh. A call that was interrupted can be
    repeated. Only the process that made a sender can use it.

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
        self._options = LinkOptions(addresses, transport, device, bucket_bytes, timeout, secret)
        self._turn = threading.RLock()
        self._version = 0
        self._closed = False
        self._process = os.getpid()
        self._link: Link | None = None
        self._on_the_link(lambda link: None)

    def send(
        self,
        source: Source,
        *,
        version: int | None = None,
        partial: bool = False,
        in_flight: Literal["recompute", "keep_kv"] = "recompute",
    ) -> int:
        """Like `Engine.update_weights`. Returns once every engine serves the same new version."""
        self._require_own_process()
        options, had_gradients = UpdateOptions(version, partial, in_flight), torch.is_grad_enabled()
        try:
            return self._send(read_source(source), options)
        except BaseException:
            torch.set_grad_enabled(had_gradients)  # An interrupt can get between `no_grad`'s steps.
            raise

    def pause(self, mode: Literal["keep", "wait", "abort"] = "keep") -> None:
        self._call("pause", checks.choice("mode", mode, ("keep", "wait", "abort")))

    def resume(self) -> None:
        self._call("resume")

    def sleep(self, level: Literal[1, 2] = 1) -> None:
        self._call("sleep", checks.integer("level", level))

    def wake(self, *tags: Literal["weights", "kv_cache"]) -> None:
        self._call("wake", *(checks.choice("a tag", tag, ("weights", "kv_cache")) for tag in tags))

    def close(self) -> None:
        """In a forked child it does nothing, as the connections are the parent's."""
        if os.getpid() == self._process:
            with self._turn:
                self._closed = True
                self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, entries: Entries, options: UpdateOptions) -> int:
        unread = iter(entries)
        try:
            with torch.no_grad():
                version = self._on_the_link(lambda link: link.update(entries, unread, options))
        except Exception:
            with suppress(Exception):
                join_gathers(unread)  # The other ranks do not know of the failure.
            raise
        if version is None:
            join_gathers(unread)
            version = self._version + 1 if options.version is None else options.version
        self._version = version
        return version

    def _call(self, method: str, *arguments: object) -> None:
        self._on_the_link(lambda link: link.call(method, arguments))

    def _on_the_link(self, act: Callable[[Link], T]) -> T | None:
        """Connects afresh if need be. Gives None if there are no addresses."""
        self._require_own_process()  # Before the lock, which a fork may have copied while held.
        with self._turn:
            if self._closed:
                raise TransferError("the sender is closed: create a new WeightSender")
            if not self._options.addresses:
                return None
            try:
                if self._link is None or not self._link.is_usable():
                    self._disconnect()
                    self._link = Link(self._options)
                    self._link.connect()
                return act(self._link)
            except BaseException as error:
                if self._link is not None:
                    self._link.give_up(error)
                raise

    def _disconnect(self) -> None:
        if self._link is not None:
            self._link.close()
            self._link = None

    def _require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise TransferError(
                f"this WeightSender belongs to process {self._process}, and a forked child cannot "
                "use it: call it from that process"
            )
