"""A connection between two ranks, which notices when the other has died or frozen."""

import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from rollout.engine.parallel.wire import Wire
from rollout.errors import EngineStateError

TIMEOUT_SECONDS = 120
_MESSAGE, _HEARTBEAT, _CLOSE = b"m", b"h", b"f"


class Connection:
    """A thread reads all that arrives, so a sender never waits for the other rank's work."""

    def __init__(
        self, connection: socket.socket, rank: int, wire: Wire, on_lost: Callable[[str], None]
    ) -> None:
        self._socket, self._rank, self._wire, self._on_lost = connection, rank, wire, on_lost
        self._socket.settimeout(TIMEOUT_SECONDS)
        self._received: SimpleQueue[bytearray | None] = SimpleQueue()
        self._sending, self._last_sent = threading.Lock(), 0.0
        self._cause = ""
        self._thread = threading.Thread(target=self._listen, name="rollout-connection", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send(self, encoded: bytes) -> None:
        """If it cannot, the connection is lost, which `on_lost` and `receive` tell."""
        with self._sending:
            self._send(_MESSAGE, encoded)

    def receive(self) -> Any:
        if (data := self._received.get()) is None:
            self._received.put(None)
            raise EngineStateError(self._cause)
        return self._wire.decode(data)

    def close(self, cause: str) -> None:
        """Tells the other rank why, if it is listening."""
        self._cause = self._cause or cause
        self._offer(_CLOSE, cause.encode(errors="replace"))
        self._hang_up()

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send(self, kind: bytes, body: bytes) -> None:
        try:
            self._socket.sendall(kind + len(body).to_bytes(8) + body)
            self._last_sent = time.monotonic()
        except BaseException as error:  # Half a message may have gone.
            self._hang_up()
            if not isinstance(error, OSError):
                raise

    def _offer(self, kind: bytes, body: bytes) -> None:
        """Sends unless that would mean waiting."""
        if self._sending.acquire(timeout=0.1):
            try:
                if self._is_ready(select.POLLOUT, 0):
                    self._send(kind, body)
            finally:
                self._sending.release()

    def _is_ready(self, event: int, seconds: int) -> bool:
        if self._socket.fileno() < 0:
            return False
        (poll := select.poll()).register(self._socket, event)
        return bool(poll.poll(1000 * seconds))

    def _listen(self) -> None:
        try:
            cause = self._relay()
        except (OSError, EOFError):
            cause = f"rank {self._rank} has died"
        self._cause = self._cause or cause
        self._hang_up()
        self._on_lost(self._cause)
        self._received.put(None)
        with self._sending:
            self._socket.close()

    def _relay(self) -> str:
        """Silence is counted in waits, not by the clock, as both ranks may have been suspended."""
        silent = 0
        while silent < TIMEOUT_SECONDS:
            if time.monotonic() - self._last_sent > 1:
                self._offer(_HEARTBEAT, b"")
            silent += 1
            if self._is_ready(select.POLLIN, 1):
                head, silent = self._read(9), 0
                kind, body = head[:1], self._read(int.from_bytes(head[1:]))
                if kind == _CLOSE:
                    return body.decode()
                if kind == _MESSAGE:
                    self._received.put(body)
        return f"rank {self._rank} has not answered for {TIMEOUT_SECONDS} s"

    def _read(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self._socket.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return data
