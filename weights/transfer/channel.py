"""The control channel's sockets and messages. A message is one frame holding a JSON object."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from rollout import errors
from rollout.errors import RolloutError, TransferError

PROTOCOL = 1
Message = dict[str, Any]

_MAX_MESSAGE_BYTES = 32 << 20


class Endpoint:
    """A socket that can tell when the other end has gone.

    With a secret, the link is encrypted by CurveZMQ, under a server key derived from the secret.
    A client that lacks the secret lacks that key, and cannot complete the handshake.
    """

    def __init__(
        self, context: "zmq.Context[Any]", host: str, secret: str | None, *, server: bool
    ) -> None:
        self.socket: zmq.Socket[bytes] = context.socket(zmq.ROUTER if server else zmq.DEALER)
        self.socket.linger = 0
        self.socket.maxmsgsize = _MAX_MESSAGE_BYTES
        self.socket.ipv6 = ":" in host
        if secret is not None:
            key = z85.encode(hashlib.pbkdf2_hmac("sha256", secret.encode(), b"rollout", 100_000))
            if server:
                self.socket.curve_secretkey, self.socket.curve_server = key, True
            else:
                self.socket.curve_serverkey = zmq.curve_public(key)
                self.socket.curve_publickey, self.socket.curve_secretkey = zmq.curve_keypair()
        self._monitor = self.socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._poller = zmq.Poller()
        self._poller.register(self.socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)

    def wait(self, seconds: float) -> bool:
        """Waits for a message or a disconnection. Returns whether there is a message."""
        return self.socket in dict(self._poller.poll(int(max(seconds, 0) * 1000)))

    def disconnections(self) -> Iterator[int]:
        """The descriptors of the connections lost since the last call."""
        while self._monitor.poll(0):
            yield int(recv_monitor_message(self._monitor)["value"])

    def close(self) -> None:
        self.socket.disable_monitor()
        self._monitor.close(linger=0)
        self.socket.close()


def encode(message: Message) -> bytes:
    return json.dumps(message).encode()


def decode(frame: bytes) -> Message:
    try:
        message = json.loads(frame)
    except (ValueError, RecursionError) as error:
        raise TransferError(f"a control message is not JSON: {error}") from None
    if not isinstance(message, dict):
        raise TransferError("a control message is not a JSON object")
    return message


def error_message(error: BaseException) -> Message:
    kinds = (errors.WeightError, errors.RequestError, errors.EngineStateError, TransferError)
    kind = next((each for each in kinds if isinstance(error, each)), TransferError)
    text = str(error) if isinstance(error, RolloutError) else f"{type(error).__name__}: {error}"
    return {"error": kind.__name__, "cause": text}


def error_from(message: Message, address: str) -> RolloutError:
    kinds = {kind.__name__: kind for kind in RolloutError.__subclasses__()}
    return kinds.get(message["error"], TransferError)(f"{address}: {message.get('cause')}")
