"""The engine's end of a transfer: a thread that serves senders, one request at a time."""

import logging
import threading
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Protocol

import torch

from rollout import checks
from rollout.errors import TransferError
from rollout.weights.store import WeightStore
from rollout.weights.transfer import channel
from rollout.weights.transfer.channel import Message
from rollout.weights.transfer.control_server import Client, ControlRequest, ControlServer
from rollout.weights.transfer.transfer import Session, Transfer
from rollout.weights.transfer.transports.base import Setup
from rollout.weights.transfer.transports.identity import DeviceIdentity, check_reach
from rollout.weights.transfer.transports.registry import TRANSPORTS
from rollout.weights.update import Update, UpdateOptions

_log = logging.getLogger("rollout")
_CALLS = ("pause", "resume", "sleep", "wake")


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


class Receiver:
    def __init__(self, host: Host, address: str, secret: str | None) -> None:
        self._host = host
        self._server = ControlServer(address, secret)
        self.address = self._server.address
        self._sessions: dict[Client, Session] = {}
        self.thread = threading.Thread(target=self._run, name="rollout-receiver", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        """Its thread ends soon after."""
        self._server.is_stopping = True

    def _run(self) -> None:
        if (device := self._host.store.device).type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream())
        with closing(self._server) as server:
            while not server.is_stopping:
                if (request := server.next_request()) is not None:
                    try:
                        self._serve(request)
                    except Exception as error:
                        server.answer(request, channel.error_message(error))
                for client in [each for each in self._sessions if each.is_gone]:
                    self._end_session(client)
            for client in list(self._sessions):
                self._end_session(client)

    def _serve(self, request: ControlRequest) -> None:
        message, answer = request.message, Message()
        match message.get("op"):
            case "hello":
                answer = self._hello(message)
                request.client.has_said_hello = True
            case _ if not request.client.has_said_hello:
                raise TransferError('a connection must begin with "hello"')
            case "join":
                self._join(request)
            case "begin":
                self._update(self._session(request.client), request)
                return
            case "call":
                method = checks.choice("method", message["method"], _CALLS, TransferError)
                getattr(self._host, method)(*message["arguments"])
            case "leave":
                self._end_session(request.client)
            case "cancel":
                pass
            case "bucket" | "check" | "commit":
                answer = request.client.last_failure or channel.error_message(
                    TransferError("no update is in progress")
                )
            case other:
                raise TransferError(f"{other!r} is not an operation of the control channel")
        self._server.answer(request, answer)

    def _hello(self, message: Message) -> Message:
        store = self._host.store
        if message["protocol"] != channel.PROTOCOL:
            raise TransferError("the sender speaks another protocol; install one version on both")
        check_reach(
            message["transport"],
            DeviceIdentity(**message["place"]),
            DeviceIdentity.of(store.device),
        )
        return {"dtype": str(store.dtype).removeprefix("torch."), "ties": store.ties}

    def _join(self, request: ControlRequest) -> None:
        message, client = request.message, request.client
        self._end_session(client)
        setup = Setup(
            rank=checks.integer("rank", message["rank"], 1),
            world=checks.integer("world", message["world"], message["rank"] + 1),
            bucket_bytes=checks.integer("bucket_bytes", message["bucket_bytes"], 256),
            timeout=checks.number("timeout", message["timeout"], 0.001, 86_400),
            device=self._host.store.device,
            remote_host=client.host,
            check_remote=partial(self._server.require_present, client),
        )
        consumer = TRANSPORTS[message["transport"]].consumer(setup, message["invitation"])
        self._sessions[client] = Session(setup, consumer)

    def _update(self, session: Session, begin: ControlRequest) -> None:
        """An error before the answer to `begin` is a refusal, and has changed nothing."""
        options, manifest = UpdateOptions(**begin.message["options"]), begin.message["manifest"]
        if manifest is not None:
            entries = [(name, tuple(shape)) for name, shape in manifest]
            Update(self._host.store, options).check(entries, whole=True)
        transfers: list[Transfer] = []

        def write(update: Update) -> None:
            transfers.append(Transfer(self._server, session, update, self._host.store, begin))
            transfers[0].run()

        try:
            self._host.update(options, write, by_sender=True)
        except Exception as error:
            if not transfers:
                raise
            failure = channel.error_message(error)
            _log.warning("a weight transfer failed: %s", failure["cause"])
            begin.client.last_failure = failure
            if transfers[
                0
            ].has_moved_data:  # A collective may be left waiting, and hold up the GPU.
                self._end_session(begin.client)
            transfers[0].answer(failure)
        else:
            transfers[0].answer({})

    def _session(self, client: Client) -> Session:
        if client not in self._sessions:
            raise TransferError("this sender has not joined the engine")
        return self._sessions[client]

    def _end_session(self, client: Client) -> None:
        if (session := self._sessions.pop(client, None)) is not None:
            session.consumer.close()
