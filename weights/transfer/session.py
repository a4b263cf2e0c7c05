"""One sender's calls, as the engine serves them."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal, Protocol

from rollout import checks
from rollout.errors import TransferError
from rollout.rpc.failure import Failure
from rollout.rpc.server import Request, Server
from rollout.rpc.service import Service
from rollout.weights.store import WeightStore
from rollout.weights.transfer import buckets
from rollout.weights.transfer.protocol import PROTOCOL, BeginAnswer, HelloAnswer
from rollout.weights.transfer.transports.base import SLOTS, Consumer, Setup
from rollout.weights.transfer.transports.identity import DeviceIdentity, check_reach
from rollout.weights.transfer.transports.registry import TRANSPORTS
from rollout.weights.update import Update, UpdateOptions

_log = logging.getLogger("rollout")


class Host(Protocol):
    """The engine, as a receiver sees it."""

    store: WeightStore

    def update(
        self, options: UpdateOptions, write: Callable[[Update], None], *, by_sender: bool
    ) -> int: ...

    def pause(self, mode: str) -> None: ...
    def resume(self) -> None: ...
    def sleep(self, level: int) -> None: ...
    def wake(self, *tags: str) -> None: ...


class Session:
    """A sender says hello and joins. An update is then: begin, the buckets, check, commit."""

    _request: Request  # The latest.
    _setup: Setup

    def __init__(self, host: Host, server: Server) -> None:
        self._host, self._server = host, server
        # A request that is read after its sender has left opens a new session, so it is refused.
        self._service = Service(self.hello)
        self._consumer: Consumer | None = None
        self._update: Update | None = None
        self._has_moved_data = False
        self._failure = Failure.of(TransferError("no update is in progress"))

    def serve(self, request: Request) -> None:
        self._request = request
        try:
            self._answer(self._service.dispatch(request.message) or {})
        except Exception as error:
            self._answer(vars(Failure.of(error)))

    def hello(self, protocol: int, transport: str, place: DeviceIdentity) -> HelloAnswer:
        if protocol != PROTOCOL:
            raise TransferError("the sender speaks another protocol; install one version on both")
        store = self._host.store
        check_reach(transport, place, DeviceIdentity.of(store.device))
        between = self.hello, self.join, self.begin, self.call, self.leave
        self._service = Service(*between, self.bucket, self.check, self.commit, self.cancel)
        return {"dtype": store.dtype, "ties": store.ties}

    def join(
        self,
        rank: int,
        world: int,
        bucket_bytes: int,
        timeout: float,
        transport: str,
        invitation: Any,
    ) -> None:
        self.leave()
        self._setup = Setup(
            rank=checks.integer("rank", rank, 1),
            world=checks.integer("world", world, rank + 1),
            bucket_bytes=checks.integer("bucket_bytes", bucket_bytes, 256),
            timeout=checks.number("timeout", timeout, 0.001, 86_400),
            device=self._host.store.device,
            remote_host=self._request.client.host,
            check_remote=partial(self._server.require_present, self._request.client),
        )
        self._consumer = TRANSPORTS[transport].consumer(self._setup, invitation)

    def leave(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            consumer.close()

    def call(
        self, method: Literal["pause", "resume", "sleep", "wake"], arguments: list[str | int]
    ) -> None:
        getattr(self._host, method)(*arguments)

    def begin(
        self, manifest: list[tuple[str, tuple[int, ...]]] | None, options: UpdateOptions
    ) -> None:
        """Returns when the update has ended. An error before its answer has changed nothing."""
        if self._consumer is None:
            raise TransferError("this sender has not joined the engine")
        if manifest is not None:
            Update(self._host.store, options).check(manifest, whole=True)
        begin, self._has_moved_data = self._request, False
        try:
            self._host.update(options, self._receive, by_sender=True)
        except Exception as error:
            if begin.is_answered:
                self._failure = Failure.of(error)
                _log.warning("a weight transfer failed: %s", self._failure.cause)
            if self._has_moved_data:  # A collective may be left waiting, and hold up the GPU.
                self.leave()
            raise
        finally:
            self._update = None

    def bucket(self, slot: int, pieces: list[buckets.Segment]) -> None:
        update, store = self._current_update(), self._host.store
        buckets.check_segments(pieces, update)
        size = sum(each.elements(store.dtype) for each in pieces) * store.dtype.itemsize
        if not (0 <= slot < SLOTS and 0 < size <= self._setup.bucket_bytes):
            raise TransferError(f"{size} bytes in slot {slot} are not the contents of one bucket")
        self._answer({})
        self._has_moved_data = True
        assert self._consumer is not None
        buckets.unpack(self._consumer.receive(slot, size).view(store.dtype), pieces, update)
        store.wait_for_copies()

    def check(self) -> None:
        self._current_update().check_complete()
        self._answer({})

    def commit(self, version: int) -> None:
        """It is answered only once the engine serves, as the sender must not go on before."""
        if not 0 <= version < 2**63:
            raise TransferError(f"{version} is not a version")
        self._current_update().version, self._update = version, None

    def cancel(self, cause: str) -> None:
        if self._update is not None:
            raise TransferError(f"the sender gave up: {cause}")

    def _receive(self, update: Update) -> None:
        service, self._update = Service(self.bucket, self.check, self.commit, self.cancel), update
        self._answer(BeginAnswer(version=update.version))
        while self._update is not None:
            self._request = self._server.next_from(self._request.client, self._setup.timeout)
            service.dispatch(self._request.message)

    def _current_update(self) -> Update:
        """An update that failed between two requests reports that to the next."""
        if self._update is None:
            raise self._failure.to_error(TransferError)
        return self._update

    def _answer(self, answer: Mapping[str, object]) -> None:
        self._server.answer(self._request, answer)
