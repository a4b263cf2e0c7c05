"""The engine's end of a transfer: a thread that serves senders, one request at a time."""

import logging
import threading
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch

from rollout import checks
from rollout.errors import TransferError
from rollout.weights.layout import Layout
from rollout.weights.remote import buckets, channel
from rollout.weights.remote.channel import Message
from rollout.weights.remote.mailbox import Caller, Letter, Mailbox
from rollout.weights.transports.base import SLOTS, Inlet, Setup
from rollout.weights.transports.place import Place, check_reach
from rollout.weights.transports.registry import TRANSPORTS
from rollout.weights.update import Update, UpdateOptions

_log = logging.getLogger("rollout")
_CALLS = ("pause", "resume", "sleep", "wake")


class Host(Protocol):
    """The engine, as a receiver sees it."""

    layout: Layout

    def updating(self, options: UpdateOptions) -> AbstractContextManager[Update]: ...
    def transfer_failed(self, cause: str) -> None: ...
    def pause(self, mode: str) -> None: ...
    def resume(self) -> None: ...
    def sleep(self, level: int) -> None: ...
    def wake(self, *tags: str) -> None: ...


@dataclass
class _Session:
    setup: Setup
    inlet: Inlet
    late_error: Exception | None = None  # Arose after its letter was answered.


class Receiver:
    def __init__(self, host: Host, address: str, secret: str | None) -> None:
        self._host = host
        self._mailbox = Mailbox(address, secret)
        self.address = self._mailbox.address
        self._sessions: dict[Caller, _Session] = {}
        self._thread = threading.Thread(target=self._run, name="rollout-receiver", daemon=True)
        self._thread.start()

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def close(self) -> None:
        self._mailbox.stopping.set()
        self._thread.join()

    def _run(self) -> None:
        if (device := self._host.layout.device).type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream())
        with closing(self._mailbox) as mailbox:
            while not mailbox.stopping.is_set():
                if (letter := mailbox.next_letter()) is not None:
                    try:
                        self._serve(letter)
                    except Exception as error:
                        mailbox.answer(letter, channel.error_message(error))
                for caller in [each for each in self._sessions if each.is_gone]:
                    self._end_session(caller)
            for caller in list(self._sessions):
                self._end_session(caller)

    def _serve(self, letter: Letter) -> None:
        message, answer = letter.message, Message()
        match message.get("op"):
            case "hello":
                answer = self._hello(message)
            case "join":
                self._join(letter)
            case "begin":
                self._update(self._session(letter.caller), letter)
                return
            case "call":
                method = checks.choice("method", message["method"], _CALLS, TransferError)
                getattr(self._host, method)(*message["arguments"])
            case "leave":
                self._end_session(letter.caller)
            case "cancel":
                pass
            case "bucket" | "check" | "commit":
                error = self._session(letter.caller).late_error
                raise error or TransferError("no update is in progress")
            case other:
                raise TransferError(f"{other!r} is not an operation of the control channel")
        self._mailbox.answer(letter, answer)

    def _hello(self, message: Message) -> Message:
        layout = self._host.layout
        if message["protocol"] != channel.PROTOCOL:
            raise TransferError("the sender speaks another protocol; install one version on both")
        check_reach(message["transport"], Place(**message["place"]), Place.of(layout.device))
        return {"dtype": str(layout.dtype).removeprefix("torch."), "ties": layout.ties}

    def _join(self, letter: Letter) -> None:
        message, caller = letter.message, letter.caller
        self._end_session(caller)
        setup = Setup(
            rank=checks.integer("rank", message["rank"], 1),
            world=checks.integer("world", message["world"], message["rank"] + 1),
            bucket_bytes=checks.integer("bucket_bytes", message["bucket_bytes"], 256),
            timeout=checks.number("timeout", message["timeout"], 0.001, 86_400),
            device=self._host.layout.device,
            peer_host=caller.host,
            check_peer=partial(self._mailbox.require_present, caller),
        )
        inlet = TRANSPORTS[message["transport"]].inlet(setup, message["invitation"])
        self._sessions[caller] = _Session(setup, inlet)

    def _update(self, session: _Session, begin: Letter) -> None:
        """An error before the answer to `begin` is a refusal, and has changed nothing."""
        options, manifest = UpdateOptions(**begin.message["options"]), begin.message["manifest"]
        if manifest is not None:
            entries = [(name, tuple(shape)) for name, shape in manifest]
            Update(self._host.layout, options).check(entries, whole=True)
        session.late_error, transfer = None, None
        try:
            with self._host.updating(options) as update:
                transfer = _Transfer(self._mailbox, session, update, self._host.layout, begin)
                transfer.run()
        except Exception as error:
            if transfer is None:
                raise
            failure = channel.error_message(error)
            _log.warning("a weight transfer failed: %s", failure["cause"])
            self._host.transfer_failed(failure["cause"])
            session.late_error = error
            transfer.answer(failure)
        else:
            transfer.answer({})

    def _session(self, caller: Caller) -> _Session:
        if caller not in self._sessions:
            raise TransferError("this sender has not joined the engine")
        return self._sessions[caller]

    def _end_session(self, caller: Caller) -> None:
        if (session := self._sessions.pop(caller, None)) is not None:
            session.inlet.close()


class _Transfer:
    """The messages of one update, from the answer to "begin" until "commit"."""

    def __init__(
        self, mailbox: Mailbox, session: _Session, update: Update, layout: Layout, begin: Letter
    ) -> None:
        self._mailbox, self._session, self._update, self._layout = mailbox, session, update, layout
        self._caller = begin.caller
        self._unanswered: Letter | None = begin

    def run(self) -> None:
        """Leaves "commit" unanswered, as the sender must not go on before the engine serves."""
        self.answer({"version": self._update.version})
        while True:
            self._unanswered = self._mailbox.next_from(self._caller, self._session.setup.timeout)
            match self._unanswered.message:
                case {"op": "bucket", "slot": int(slot), "pieces": list(items)} if (
                    0 <= slot < SLOTS
                ):
                    self._take_bucket(slot, [buckets.Piece.parse(item) for item in items])
                case {"op": "check"}:
                    self._update.check_complete()
                    self.answer({})
                case {"op": "commit", "version": int(version)} if 0 <= version < 2**63:
                    self._update.version = version
                    return
                case {"op": "cancel", "cause": cause}:
                    raise TransferError(f"the sender gave up: {cause}")
                case _:
                    raise TransferError("the sender's message does not belong in an update")

    def answer(self, answer: Message) -> None:
        if self._unanswered is not None:
            self._mailbox.answer(self._unanswered, answer)
            self._unanswered = None

    def _take_bucket(self, slot: int, pieces: list[buckets.Piece]) -> None:
        buckets.check_pieces(pieces, self._update)
        size = sum(piece.elements for piece in pieces) * self._layout.dtype.itemsize
        if not 0 < size <= self._session.setup.bucket_bytes:
            raise TransferError(f"{size} bytes are not the contents of one bucket")
        self.answer({})
        bucket = self._session.inlet.receive(slot, size)
        buckets.unpack(bucket.view(self._layout.dtype), pieces, self._update)
        self._layout.wait_for_copies()
