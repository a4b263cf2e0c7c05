"""The sender's control connections: one message to every engine, and every answer by a deadline."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any

import zmq

from rollout.errors import RequestError, RolloutError, TransferError
from rollout.weights.remote import channel
from rollout.weights.remote.address import host_of
from rollout.weights.remote.channel import Endpoint, Message


class Peers:
    def __init__(self, addresses: Sequence[str], secret: str | None, timeout: float) -> None:
        self._timeout = timeout
        self._endpoints: dict[str, Endpoint] = {}
        self._lost: set[str] = set()
        self._serial = 0
        with ExitStack() as stack:
            context: zmq.Context[Any] = stack.enter_context(zmq.Context())
            for address in addresses:
                endpoint = Endpoint(context, host_of(address, secret), secret, server=False)
                self._endpoints[address] = stack.enter_context(closing(endpoint))
                try:
                    endpoint.socket.connect(address)
                except zmq.ZMQError as error:
                    raise RequestError(f"{address} is not a usable address: {error}") from error
            self._resources = stack.pop_all()

    def ask(self, message: Message, meanwhile: Callable[[], None] = lambda: None) -> list[Message]:
        """Each engine also gets its rank. Raises the first error that an engine answers with."""
        self._tell(message)
        meanwhile()
        deadline = time.monotonic() + self._timeout
        return [self._answer(address, message["op"], deadline) for address in self._endpoints]

    def notify(self, message: Message, seconds: float) -> None:
        """Like `ask`, for engines that may be dead: waits briefly and ignores every failure."""
        self._tell(message)
        deadline = time.monotonic() + min(seconds, self._timeout)
        for address in self._endpoints:
            with suppress(RolloutError):
                self._answer(address, message["op"], deadline)

    def check(self) -> None:
        """Raises if an engine has gone."""
        for address in self._endpoints:
            self._require_connected(address)

    def close(self) -> None:
        self._resources.close()

    def _tell(self, message: Message) -> None:
        self._serial += 1
        for rank, (address, endpoint) in enumerate(self._endpoints.items(), 1):
            if address not in self._lost:
                with suppress(zmq.Again):  # The missing answer reports it.
                    frame = channel.encode(message | {"serial": self._serial, "rank": rank})
                    endpoint.socket.send(frame, zmq.NOBLOCK)

    def _answer(self, address: str, operation: str, deadline: float) -> Message:
        endpoint = self._endpoints[address]
        while True:
            while endpoint.wait(0):
                answer = channel.decode(endpoint.socket.recv())
                if answer.get("serial") == self._serial:
                    if "error" in answer:
                        raise channel.error_from(answer, address)
                    return answer
            self._require_connected(address)
            if (left := deadline - time.monotonic()) <= 0:
                raise TransferError(
                    f"the engine at {address} did not answer {operation!r} within "
                    f"{self._timeout:g} s; check that it is listening, or raise timeout"
                )
            endpoint.wait(left)

    def _require_connected(self, address: str) -> None:
        if list(self._endpoints[address].disconnections()):
            self._lost.add(address)
        if address in self._lost:
            raise TransferError(
                f"the engine at {address} hung up: it has ended, or its secret differs"
            )
