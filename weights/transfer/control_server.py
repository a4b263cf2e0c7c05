"""The engine's control socket: requests from any number of senders, and who has hung up."""

import socket
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

import zmq

from rollout.errors import RequestError, TransferError
from rollout.weights.transfer import channel
from rollout.weights.transfer.address import host_of
from rollout.weights.transfer.channel import Endpoint, Message

_POLL_SECONDS = 0.05


@dataclass(eq=False)
class Caller:
    identity: bytes
    descriptor: int
    host: str
    is_gone: bool = False
    has_greeted: bool = False  # A message that is read after its sender left makes a new caller.
    last_failure: Message | None = None  # Answers its next message, if none was open then.


@dataclass(frozen=True)
class Letter:
    caller: Caller
    message: Message


class ControlServer:
    """Only `is_stopping` may be used from another thread than the one that reads."""

    def __init__(self, address: str, secret: str | None) -> None:
        host = host_of(address, secret)
        self.is_stopping = False
        self._callers: dict[bytes, Caller] = {}
        self._letters: deque[Letter] = deque()
        self._context: zmq.Context[Any] = zmq.Context()
        self._endpoint = Endpoint(self._context, host, secret, server=True)
        self._endpoint.socket.router_mandatory = True  # An answer to a sender that has left fails.
        try:
            # ZeroMQ binds to addresses and interfaces, not to names.
            self._endpoint.socket.bind(address.replace("//localhost", "//127.0.0.1"))
        except zmq.ZMQError as error:
            self.close()
            raise RequestError(f"cannot listen at {address}: {error}") from error
        bound = self._endpoint.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.address = bound.replace("//0.0.0.0:", f"//{socket.gethostname()}:")

    def next_letter(self) -> Letter | None:
        """Waits briefly for anyone's."""
        self._fetch(0 if self._letters else _POLL_SECONDS)
        return self._letters.popleft() if self._letters else None

    def next_from(self, caller: Caller, timeout: float) -> Letter:
        """Other callers' letters wait their turn."""
        deadline = time.monotonic() + timeout
        while True:
            self.require_present(caller)
            if letter := next((each for each in self._letters if each.caller is caller), None):
                self._letters.remove(letter)
                return letter
            if time.monotonic() > deadline:
                raise TransferError(f"the sender was silent for {timeout:g} s")
            self._endpoint.wait(_POLL_SECONDS)

    def require_present(self, caller: Caller) -> None:
        self._fetch(0)
        if caller.is_gone:
            raise TransferError("the sender closed the connection")
        if self.is_stopping:
            raise TransferError("the engine is closing")

    def answer(self, letter: Letter, answer: Message) -> None:
        serial = letter.message.get("serial")
        frame = channel.encode(answer | {"serial": serial if isinstance(serial, int) else None})
        try:
            self._endpoint.socket.send_multipart([letter.caller.identity, frame], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno == zmq.EHOSTUNREACH:  # Or else it reads no answers, and loses this one.
                self._forget(letter.caller)

    def close(self) -> None:
        self._endpoint.close()
        self._context.term()

    def _forget(self, caller: Caller) -> None:
        caller.is_gone = True
        self._callers.pop(caller.identity, None)
        self._letters = deque(each for each in self._letters if each.caller is not caller)

    def _fetch(self, seconds: float) -> None:
        has_message = self._endpoint.wait(seconds)
        # Before any message, as a new connection may reuse the descriptor of a lost one.
        lost = set(self._endpoint.disconnections())
        for caller in [each for each in self._callers.values() if each.descriptor in lost]:
            self._forget(caller)
        if has_message:
            identity, *frames = self._endpoint.socket.recv_multipart(copy=False)
            body: Any = frames[-1]
            newcomer = Caller(identity.bytes, body.get(zmq.SRCFD), body.get("Peer-Address"))
            caller = self._callers.setdefault(identity.bytes, newcomer)
            try:
                self._letters.append(Letter(caller, channel.decode(body.bytes)))
            except TransferError as error:
                self.answer(Letter(caller, {}), channel.error_message(error))
