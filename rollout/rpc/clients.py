"""The sender's control connections: one message to every engine, and every answer by a deadline."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any

import zmq

from rollout.errors import RequestError, RolloutError, TransferError
from rollout.rpc.address import host_of
from rollout.rpc.codec import Message, encode
from rollout.rpc.endpoint import POLL_SECONDS, Endpoint
from rollout.rpc.failure import Failure
from rollout.rpc.service import Header


class Clients:
    def __init__(
        self,
        addresses: list[str],
        secret: str | None,
        timeout: float,
        require_open: Callable[[], None],
    ) -> None:
        """`require_open` raises once the sender is closing, which ends a wait for an answer."""
        self._timeout, self._require_open = timeout, require_open
        self._endpoints: dict[str, Endpoint] = {}
        self._lost: set[str] = set()
        self._serial = 0
        with ExitStack() as stack:
            context: zmq.Context[Any] = stack.enter_context(zmq.Context())
            for address in addresses:
                endpoint = Endpoint(context, zmq.DEALER)
                self._endpoints[address] = stack.enter_context(closing(endpoint))
                endpoint.prepare_tcp(host_of(address, secret), secret)
                try:
                    endpoint.socket.connect(address)
                except zmq.ZMQError as error:
                    raise RequestError(f"{address} is not a usable address: {error}") from error
            self._resources = stack.pop_all()

    def ask(
        self, request: dict[str, object], meanwhile: Callable[[], None] = lambda: None
    ) -> list[Message]:
        """Each engine also gets its rank. Raises the first error that an engine answers with."""
        self._tell(request)
        meanwhile()
        deadline = time.monotonic() + self._timeout
        answers = []
        for address in self._endpoints:
            while (answer := self._answer(address)) is None:
                self._require_open()
                if time.monotonic() > deadline:
                    raise TransferError(
                        f"the engine at {address} did not answer {request['op']!r} within "
                        f"{self._timeout:g} s; check that it is listening, or raise timeout"
                    )
            if answer.read(Header).error is not None:
                raise answer.read(Failure).to_error(TransferError, f"{address}: ")
            answers.append(answer)
        return answers

    def cancel(self, cause: BaseException, seconds: float) -> None:
        self._notify(
            {"op": "cancel", "cause": Failure.of(cause).cause}, min(seconds, self._timeout)
        )

    def leave(self, seconds: float) -> None:
        """Waits this long for each engine to close its end of the transport, or to hang up."""
        # An engine that is still in an update would refuse to be left.
        self._tell({"op": "cancel", "cause": "it was closed"})
        self._notify({"op": "leave"}, seconds)

    def check(self) -> None:
        """Raises if an engine has gone, or the sender is closing."""
        self._require_open()
        for address in self._endpoints:
            self._require_connected(address)

    def close(self) -> None:
        self._resources.close()

    def _notify(self, request: dict[str, object], seconds: float) -> None:
        """Like `ask`, for engines that may be dead: it ignores every failure."""
        self._tell(request)
        deadline = time.monotonic() + seconds
        for address in self._endpoints:
            with suppress(RolloutError):
                while self._answer(address) is None and time.monotonic() < deadline:
                    pass

    def _tell(self, request: dict[str, object]) -> None:
        self._serial += 1
        for rank, (address, endpoint) in enumerate(self._endpoints.items(), 1):
            if address not in self._lost:
                with suppress(zmq.Again):  # The missing answer reports it.
                    frame = encode(request | {"serial": self._serial, "rank": rank})
                    endpoint.socket.send(frame, zmq.NOBLOCK)

    def _answer(self, address: str) -> Message | None:
        """Waits briefly for the answer to the last message."""
        endpoint = self._endpoints[address]
        endpoint.wait(0 if address in self._lost else POLL_SECONDS)
        while endpoint.wait(0):
            answer = Message(endpoint.socket.recv())
            if answer.read(Header).serial == self._serial:
                return answer
        self._require_connected(address)
        return None

    def _require_connected(self, address: str) -> None:
        if self._endpoints[address].disconnections():
            self._lost.add(address)
        if address in self._lost:
            raise TransferError(
                f"the engine at {address} hung up: it has ended, or its secret differs"
            )
