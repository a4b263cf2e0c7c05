"""A sender's live connection to its engines: the control sockets and the data transport."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict

import torch

from rollout.errors import RolloutError, TransferError
from rollout.weights.entry import Entry
from rollout.weights.remote import buckets, channel
from rollout.weights.remote.address import host_of
from rollout.weights.remote.channel import Message
from rollout.weights.remote.options import LinkOptions
from rollout.weights.remote.peers import Peers
from rollout.weights.sources import Entries
from rollout.weights.transports.base import SLOTS, Setup
from rollout.weights.transports.place import Place
from rollout.weights.transports.registry import TRANSPORTS
from rollout.weights.update import UpdateOptions, check_ties

_FAREWELL_SECONDS = 2.0


class Link:
    """An update is: begin, with the manifest if there is one; the buckets; commit.

    Each bucket's contents are announced, and accepted by every engine, before its bytes move. So
    a refusal never leaves a rank waiting in a collective.
    """

    def __init__(self, options: LinkOptions) -> None:
        self.in_transfer = False  # Stays set if one fails, as collectives may be left half done.
        world = len(options.addresses) + 1
        terms = {"world": world, "bucket_bytes": options.bucket_bytes, "timeout": options.timeout}
        with ExitStack() as stack, _as_transfer_error():
            self.peers = peers = Peers(options.addresses, options.secret, options.timeout)
            stack.enter_context(closing(peers))
            hello = {"op": "hello", "protocol": channel.PROTOCOL, "transport": options.transport}
            engines = peers.ask(hello | {"place": asdict(Place.of(options.device))})
            if len(dtypes := {engine["dtype"] for engine in engines}) > 1:
                raise TransferError(
                    f"the engines differ in dtype {sorted(dtypes)}: use a sender each"
                )
            self._dtype: torch.dtype = getattr(torch, dtypes.pop())
            self._ties: dict[str, str] = engines[0]["ties"]

            host = host_of(options.addresses[0], options.secret)
            setup = Setup(
                0, world, options.bucket_bytes, options.timeout, options.device, host, peers.check
            )
            self._outlet = TRANSPORTS[options.transport].outlet(setup)
            stack.enter_context(closing(self._outlet))
            join = {"op": "join", "transport": options.transport, **terms}
            peers.ask(join | {"invitation": self._outlet.invitation}, meanwhile=self._outlet.join)
            self._resources = stack.pop_all()

    def begin(self, entries: Entries, options: UpdateOptions) -> int:
        """Stops the engines, unless one refuses. Returns the version that they will all get."""
        manifest = None
        if isinstance(entries, list):
            manifest = [(entry.name, entry.shape) for entry in entries]
            check_ties(entries, self._ties, self._dtype, may_gather=False)
        answers = self.peers.ask({"op": "begin", "manifest": manifest, "options": asdict(options)})
        return int(max(answer["version"] for answer in answers))

    def transfer(self, entries: Iterable[Entry], version: int) -> None:
        outlet, slots, slot = self._outlet, itertools.cycle(range(SLOTS)), 0

        def claim() -> torch.Tensor:
            nonlocal slot
            with _as_transfer_error():
                return outlet.claim(slot := next(slots)).view(self._dtype)

        self.in_transfer = True
        for pieces in buckets.pack(entries, claim):
            with _as_transfer_error():
                outlet.seal()
                self.peers.ask({"op": "bucket", "slot": slot, "pieces": pieces})
                outlet.send(slot, sum(piece.elements for piece in pieces) * self._dtype.itemsize)
        self.peers.ask({"op": "check"})
        self.peers.ask({"op": "commit", "version": version})
        self.in_transfer = False

    def cancel(self, cause: BaseException) -> None:
        """Ends the update on every engine that is still in it."""
        message: Message = {"op": "cancel", **channel.error_message(cause)}
        self.peers.notify(message, _FAREWELL_SECONDS)

    def close(self) -> None:
        self.peers.notify({"op": "leave"}, _FAREWELL_SECONDS)
        self._resources.close()


@contextmanager
def _as_transfer_error() -> Iterator[None]:
    try:
        yield
    except RolloutError:
        raise
    except (RuntimeError, OSError) as error:
        raise TransferError(f"the transport failed: {error}") from error
