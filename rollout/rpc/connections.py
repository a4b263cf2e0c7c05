"""Connections between ranks on one machine, which notice when a rank has died or frozen."""

import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

import zmq

from rollout.errors import EngineStateError
from rollout.rpc.codec import Message, encode
from rollout.rpc.endpoint import Endpoint
from rollout.threads import SafeFuture

_HEARTBEAT, _CLOSE = b"\1", b"\2"  # No JSON starts with either.
_FLUSH_SECONDS = 20


class Connections:
    """From rank 0 to each other rank, or from one of those to rank 0. All end with the first.

    A socket serves one thread at a time, so each direction has its own. Any thread may send, and
    never waits. The reader takes in all that arrives, and exchanges heartbeats.
    """

    def __init__(self, folder: str, rank: int, size: int, timeout: int) -> None:
        """Rank 0 comes first. A rank that is silent for `timeout` seconds counts as frozen."""
        self.cause: SafeFuture[str] = SafeFuture()  # Of their end.
        self.rank, self.size, self.timeout = rank, size, timeout
        self._sending = threading.RLock()
        self._context: zmq.Context[Any] = zmq.Context()
        others = [0] if rank else range(1, size)
        self._inbound = {each: self._open(folder, each, rank) for each in others}
        self._outbound = [self._open(folder, rank, each) for each in others]
        self._received = {each: SimpleQueue[bytes | None]() for each in others}
        self.reader = threading.Thread(target=self._run, name="rollout-connections", daemon=True)

    def have_all_connected(self) -> bool:
        """For rank 0, before the reader starts. It counts those that have left again."""
        endpoints = *self._inbound.values(), *self._outbound
        return all(each.socket.poll(0, zmq.POLLOUT) or each.monitor.poll(0) for each in endpoints)

    def send(self, message: object) -> None:
        self._send(encode(message))

    def receive(self) -> list[Message]:
        """One message from each. Those that arrived before the end are still delivered."""
        messages = []
        for queue in self._received.values():
            if (frame := queue.get()) is None:
                queue.put(None)
                raise EngineStateError(self.cause.result())
            messages.append(Message(frame))
        return messages

    def close(self, cause: str) -> None:
        """Tells the other ranks why. The reader ends within a second, or once that has gone out."""
        with self._sending:
            self._send(_CLOSE + cause.encode(errors="replace"))
            for queue in self._received.values():
                queue.put(None)
            if not self.cause.done():
                self.cause.set_result(cause)

    def _open(self, folder: str, source: int, target: int) -> Endpoint:
        endpoint = Endpoint(self._context, zmq.DEALER)
        socket = endpoint.socket
        if source == self.rank:  # What is queued waits for a live rank only.
            socket.sndhwm, socket.linger, socket.reconnect_ivl = 0, 1000 * _FLUSH_SECONDS, -1
        (socket.connect if self.rank else socket.bind)(f"ipc://{folder}/{source}-{target}")
        return endpoint

    def _send(self, frame: bytes) -> None:
        with self._sending:
            for endpoint in () if self.cause.done() else self._outbound:
                with suppress(zmq.Again):  # That rank has gone, which the reader reports.
                    endpoint.socket.send(frame, zmq.NOBLOCK)

    def _run(self) -> None:
        self.close(self._read())
        for endpoint in (*self._inbound.values(), *self._outbound):
            endpoint.close()
        self._context.term()

    def _read(self) -> str:
        """Silence is counted in heartbeats, not by the clock, as all may have been suspended."""
        poller, silent, next_heartbeat = zmq.Poller(), dict.fromkeys(self._inbound, 0), 0.0
        for endpoint in self._inbound.values():
            poller.register(endpoint.socket, zmq.POLLIN)
            poller.register(endpoint.monitor, zmq.POLLIN)
        while not self.cause.done():
            if is_due := time.monotonic() >= next_heartbeat:
                next_heartbeat = time.monotonic() + 1
                self._send(_HEARTBEAT)
            ready = dict(poller.poll(1000))
            for rank, endpoint in self._inbound.items():
                silent[rank] += is_due
                if endpoint.socket in ready:
                    frame, silent[rank] = endpoint.socket.recv(), 0
                    if frame.startswith(_CLOSE):
                        return frame[1:].decode()
                    if frame != _HEARTBEAT:
                        self._received[rank].put(frame)
                elif endpoint.monitor in ready and not endpoint.wait(0):
                    return f"rank {rank} has died"
                elif silent[rank] > self.timeout:
                    return f"rank {rank} has not answered for {self.timeout} s"
        return self.cause.result()
