"""A ZeroMQ socket that can tell when the other end has gone."""

import hashlib
from typing import Any

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

POLL_SECONDS = 0.05
_MAX_TCP_MESSAGE_BYTES = 32 << 20


class Endpoint:
    """One thread at a time may use it."""

    def __init__(self, context: "zmq.Context[Any]", kind: zmq.SocketType) -> None:
        self.socket: zmq.Socket[bytes] = context.socket(kind)
        self.socket.linger = 0
        self.monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._poller = zmq.Poller()
        self._poller.register(self.socket, zmq.POLLIN)
        self._poller.register(self.monitor, zmq.POLLIN)

    def prepare_tcp(self, host: str, secret: str | None) -> None:
        """With a secret, CurveZMQ encrypts the connection under a server key derived from it. A
        client that lacks the secret lacks that key, and cannot complete the handshake."""
        self.socket.maxmsgsize, self.socket.ipv6 = _MAX_TCP_MESSAGE_BYTES, ":" in host
        if secret is not None:
            key = z85.encode(hashlib.pbkdf2_hmac("sha256", secret.encode(), b"rollout", 100_000))
            if self.socket.type == zmq.ROUTER:
                self.socket.curve_secretkey, self.socket.curve_server = key, True
            else:
                self.socket.curve_serverkey = zmq.curve_public(key)
                self.socket.curve_publickey, self.socket.curve_secretkey = zmq.curve_keypair()

    def wait(self, seconds: float) -> bool:
        """Waits for a message or a disconnection. Returns whether there is a message."""
        return self.socket in dict(self._poller.poll(int(seconds * 1000)))

    def disconnections(self) -> set[int]:
        """The descriptors of the connections lost since the last call."""
        lost = set()
        while self.monitor.poll(0):
            lost.add(int(recv_monitor_message(self.monitor)["value"]))
        return lost

    def close(self) -> None:
        self.socket.disable_monitor()
        self.monitor.close(linger=0)
        self.socket.close()
