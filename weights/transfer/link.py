"""A sender's live connection to its engines: the control sockets and the data transport."""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import torch

from rollout.errors import RolloutError, TransferError
from rollout.weights.entry import Entry
from rollout.weights.sources import Entries
from rollout.weights.transfer import buckets
from rollout.weights.transfer.link_thread import LinkThread
from rollout.weights.transfer.options import LinkOptions
from rollout.weights.transfer.protocol import PROTOCOL, BeginAnswer, HelloAnswer
from rollout.weights.transfer.transports.base import SLOTS, Setup
from rollout.weights.transfer.transports.identity import DeviceIdentity
from rollout.weights.transfer.transports.registry import TRANSPORTS
from rollout.weights.update import UpdateOptions, check_ties

T = TypeVar("T")
_SHUTDOWN_SECONDS = 2.0


class Link:
    """An update is: begin, with the manifest if there is one; the buckets; commit.

    Each bucket's contents are announced, and accepted by every engine, before its bytes move. So
    a refusal never leaves a rank waiting in a collective.

    The caller's thread reads the source and fills the buckets. All else runs on the link's own.
    """

    def __init__(self, options: LinkOptions) -> None:
        self._options, self._thread = options, LinkThread()
        self._in_step = False  # Whether every engine has joined, and no exchange has broken off.
        self._in_update = self._has_sent = False
        self._finalizer = weakref.finalize(self, self._thread.stop)

    def connect(self) -> None:
        self._thread.start()
        self._run(self._connect)

    def is_usable(self) -> bool:
        """First waits for whatever an interrupted call left running."""
        if not self._in_step or self._thread.is_stopped:
            return False
        self._thread.call(partial(self._cancel, TransferError("it was interrupted")))
        return self._in_step

    def call(self, method: str, arguments: tuple[object, ...]) -> None:
        self._run(
            partial(self.clients.ask, {"op": "call", "method": method, "arguments": arguments})
        )

    def update(self, entries: Entries, unread: Iterable[Entry], options: UpdateOptions) -> int:
        """Returns the version that all the engines now serve. `unread` iterates over `entries`."""
        manifest, slots, slot = None, itertools.cycle(range(SLOTS)), 0
        if isinstance(entries, list):
            manifest = [(entry.name, entry.shape) for entry in entries]
            check_ties(entries, self._ties, self._dtype, may_gather=False)

        def claim() -> torch.Tensor:
            nonlocal slot
            return self._run(partial(self._producer.claim, slot := next(slots))).view(self._dtype)

        self._in_update, self._has_sent = True, False
        version = self._run(partial(self._begin, manifest, options))
        for segments in buckets.pack(unread, claim):
            self._run(partial(self._send_bucket, slot, segments))
        self._run(partial(self._commit, version))
        return version

    def give_up(self, cause: BaseException) -> None:
        """After a failed call: ends any update, and closes a link that is out of step."""
        with suppress(TransferError):
            if self._in_update:
                self._thread.call(partial(self._cancel, cause), _SHUTDOWN_SECONDS)
        if not self._in_step:
            self.close()

    def close(self) -> None:
        self._thread.stop()
        self._finalizer.detach()

    def _run(self, step: Callable[[], T]) -> T:
        """On the link's thread, in the order of the caller's CUDA stream."""
        device = self._options.device
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        return self._thread.call(partial(self._guarded, step, stream))

    def _guarded(self, step: Callable[[], T], stream: "torch.cuda.Stream | None") -> T:
        try:
            if stream is not None:
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            return step()
        except RolloutError as error:
            self._in_step &= not isinstance(error, TransferError)
            raise
        except (RuntimeError, OSError) as error:
            self._in_step = False
            raise TransferError(f"the transport failed: {error}") from error

    def _connect(self) -> None:
        from rollout.rpc.clients import Clients  # So that `import rollout` loads no ZeroMQ.

        options, resources = self._options, self._thread.resources
        transport, world = TRANSPORTS[options.transport], len(options.addresses) + 1
        self.clients = clients = Clients(
            options.addresses, options.secret, options.timeout, self._thread.require_open
        )
        resources.callback(clients.close)
        hello = {"op": "hello", "protocol": PROTOCOL, "transport": options.transport}
        answers = clients.ask(hello | {"place": DeviceIdentity.of(options.device)})
        engines = [each.read(HelloAnswer) for each in answers]
        if len(dtypes := {str(engine["dtype"]) for engine in engines}) > 1:
            raise TransferError(f"the engines differ in dtype {sorted(dtypes)}: use a sender each")
        self._dtype, self._ties = engines[0]["dtype"], engines[0]["ties"]

        limits = options.bucket_bytes, options.timeout
        setup = Setup(0, world, *limits, options.device, options.hosts[0], clients.check)
        self._producer = transport.producer(setup)
        resources.callback(self._producer.close)
        # CUDA leaves it undefined what happens when memory is freed while another process maps it.
        resources.callback(
            clients.leave, math.inf if transport.shares_memory else _SHUTDOWN_SECONDS
        )
        terms = {"world": world, "bucket_bytes": options.bucket_bytes, "timeout": options.timeout}
        join = {"op": "join", "transport": options.transport, **terms}
        clients.ask(join | {"invitation": self._producer.rendezvous}, meanwhile=self._producer.join)
        self._in_step = True

    def _begin(self, manifest: object, options: UpdateOptions) -> int:
        """Stops the engines, unless one refuses. Returns the version that they will all get."""
        answers = self.clients.ask({"op": "begin", "manifest": manifest, "options": options})
        return max(each.read(BeginAnswer)["version"] for each in answers)

    def _send_bucket(self, slot: int, segments: list[buckets.Segment]) -> None:
        self._has_sent = True
        self._producer.seal()
        self.clients.ask({"op": "bucket", "slot": slot, "pieces": segments})
        self._producer.send(
            slot, sum(each.elements(self._dtype) for each in segments) * self._dtype.itemsize
        )

    def _commit(self, version: int) -> None:
        self.clients.ask({"op": "check"})
        self.clients.ask({"op": "commit", "version": version})
        self._in_update = False

    def _cancel(self, cause: BaseException) -> None:
        """Ends the update on every engine that is still in it."""
        if self._in_update:
            self._in_update = False
            self._in_step &= not self._has_sent  # A collective may be left half done.
            self.clients.cancel(cause, _SHUTDOWN_SECONDS)
