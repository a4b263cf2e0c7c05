"""The engine's control socket: requests from any number of senders, and who has hung up."""

import socket
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import zmq

from rollout.errors import RequestError, TransferError
from rollout.rpc.address import host_of
from rollout.rpc.codec import Message, encode
from rollout.rpc.endpoint import POLL_SECONDS, Endpoint
from rollout.rpc.failure import Failure
from rollout.rpc.service import Header


@dataclass(eq=False)
class Client:
    identity: bytes
    descriptor: int
    host: str
    is_gone: bool = False


@dataclass(eq=False)
class Request:
    client: Client
    message: Message
    serial: int | None
    is_answered: bool = False


class Server:
    """Only `is_stopping` may be used from another thread than the one that reads."""

    def __init__(self, address: str, secret: str | None) -> None:
        host = host_of(address, secret)
        self.is_stopping = False
        self._clients: dict[bytes, Client] = {}
        self._requests: deque[Request] = deque()
        self._context: zmq.Context[Any] = zmq.Context()
        self._endpoint = Endpoint(self._context, zmq.ROUTER)
        self._endpoint.prepare_tcp(host, secret)
        self._endpoint.socket.router_mandatory = True  # An answer to a sender that has left fails.
        try:
            # ZeroMQ binds to addresses and interfaces, not to names.
            self._endpoint.socket.bind(address.replace("//localhost", "//127.0.0.1"))
        except zmq.ZMQError as error:
            self.close()
            raise RequestError(f"cannot listen at {address}: {error}") from error
        bound = self._endpoint.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.address = bound.replace("//0.0.0.0:", f"//{socket.gethostname()}:")

    def next_request(self) -> Request | None:
        """Waits briefly for anyone's."""
        self._fetch(0 if self._requests else POLL_SECONDS)
        return self._requests.popleft() if self._requests else None

    def next_from(self, client: Client, timeout: float) -> Request:
        """Other clients' requests wait their turn."""
        deadline = time.monotonic() + timeout
        while True:
            self.require_present(client)
            if request := next((each for each in self._requests if each.client is client), None):
                self._requests.remove(request)
                return request
            if time.monotonic() > deadline:
                raise TransferError(f"the sender was silent for {timeout:g} s")
            self._endpoint.wait(POLL_SECONDS)

    def require_present(self, client: Client) -> None:
        self._fetch(0)
        if client.is_gone:
            raise TransferError("the sender closed the connection")
        if self.is_stopping:
            raise TransferError("the engine is closing")

    def answer(self, request: Request, answer: Mapping[str, object]) -> None:
        """Only a request's first answer is sent."""
        if not request.is_answered:
            request.is_answered = True
            self._send(request.client, {**answer, "serial": request.serial})

    def close(self) -> None:
        self._endpoint.close()
        self._context.term()

    def _send(self, client: Client, answer: object) -> None:
        try:
            self._endpoint.socket.send_multipart([client.identity, encode(answer)], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno == zmq.EHOSTUNREACH:  # Or else it reads no answers, and loses this one.
                self._forget(client)

    def _forget(self, client: Client) -> None:
        client.is_gone = True
        self._clients.pop(client.identity, None)
        self._requests = deque(each for each in self._requests if each.client is not client)

    def _fetch(self, seconds: float) -> None:
        has_message = self._endpoint.wait(seconds)
        # Before any message, as a new connection may reuse the descriptor of a lost one.
        lost = self._endpoint.disconnections()
        for client in [each for each in self._clients.values() if each.descriptor in lost]:
            self._forget(client)
        if has_message:
            identity, *frames = self._endpoint.socket.recv_multipart(copy=False)
            body: Any = frames[-1]
            new = Client(identity.bytes, body.get(zmq.SRCFD), body.get("Peer-Address"))
            client = self._clients.setdefault(identity.bytes, new)
            try:
                message = Message(body.bytes)
                self._requests.append(Request(client, message, message.read(Header).serial))
            except TransferError as error:
                self._send(client, Failure.of(error))
