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
class Client:
    identity: bytes
    descriptor: int
    host: str
    is_gone: bool = False
    has_said_hello: bool = False  # A message that is read after its sender left makes a new client.
    last_failure: Message | None = None  # Answers its next message, if none was open then.


@dataclass(frozen=True)
class ControlRequest:
    client: Client
    message: Message


class ControlServer:
    """Only `is_stopping` may be used from another thread than the one that reads."""

    def __init__(self, address: str, secret: str | None) -> None:
        host = host_of(address, secret)
        self.is_stopping = False
        self._clients: dict[bytes, Client] = {}
        self._requests: deque[ControlRequest] = deque()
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

    def next_request(self) -> ControlRequest | None:
        """Waits briefly for anyone's."""
        self._fetch(0 if self._requests else _POLL_SECONDS)
        return self._requests.popleft() if self._requests else None

    def next_from(self, client: Client, timeout: float) -> ControlRequest:
        """Other clients' requests wait their turn."""
        deadline = time.monotonic() + timeout
        while True:
            self.require_present(client)
            if request := next((each for each in self._requests if each.client is client), None):
                self._requests.remove(request)
                return request
            if time.monotonic() > deadline:
                raise TransferError(f"the sender was silent for {timeout:g} s")
            self._endpoint.wait(_POLL_SECONDS)

    def require_present(self, client: Client) -> None:
        self._fetch(0)
        if client.is_gone:
            raise TransferError("the sender closed the connection")
        if self.is_stopping:
            raise TransferError("the engine is closing")

    def answer(self, request: ControlRequest, answer: Message) -> None:
        serial = request.message.get("serial")
        frame = channel.encode(answer | {"serial": serial if isinstance(serial, int) else None})
        try:
            self._endpoint.socket.send_multipart([request.client.identity, frame], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno == zmq.EHOSTUNREACH:  # Or else it reads no answers, and loses this one.
                self._forget(request.client)

    def close(self) -> None:
        self._endpoint.close()
        self._context.term()

    def _forget(self, client: Client) -> None:
        client.is_gone = True
        self._clients.pop(client.identity, None)
        self._requests = deque(each for each in self._requests if each.client is not client)

    def _fetch(self, seconds: float) -> None:
        has_message = self._endpoint.wait(seconds)
        # Before any message, as a new connection may reuse the descriptor of a lost one.
        lost = set(self._endpoint.disconnections())
        for client in [each for each in self._clients.values() if each.descriptor in lost]:
            self._forget(client)
        if has_message:
            identity, *frames = self._endpoint.socket.recv_multipart(copy=False)
            body: Any = frames[-1]
            new = Client(identity.bytes, body.get(zmq.SRCFD), body.get("Peer-Address"))
            client = self._clients.setdefault(identity.bytes, new)
            try:
                self._requests.append(ControlRequest(client, channel.decode(body.bytes)))
            except TransferError as error:
                self.answer(ControlRequest(client, {}), channel.error_message(error))
