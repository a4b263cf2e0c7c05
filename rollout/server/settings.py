"""The server's settings and its socket, which are checked before the model is loaded."""

import ipaddress
import socket
from dataclasses import dataclass, field

from rollout import RequestError, checks

BACKLOG = 4096  # A trainer opens a connection for each sample, all at once.


@dataclass(frozen=True, kw_only=True)
class Settings:
    served_model_name: str
    device: str = "auto"
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 16 << 20
    transfer_timeout: float = 120
    health_timeout: float = 20

    def __post_init__(self) -> None:
        checks.number("--port", self.port, 0, 65_535)
        checks.integer("--max-body-bytes", self.max_body_bytes, 1)
        checks.number("--transfer-timeout", self.transfer_timeout, 0.001, 86_400)
        checks.number("--health-timeout", self.health_timeout, 0.001, 86_400)
        key = self.api_key
        if key is not None and (len(key) < 16 or not all("!" <= each <= "~" for each in key)):
            raise RequestError("the API key must be 16 or more ASCII characters, with no spaces")

    def listen(self) -> socket.socket:
        try:
            (family, *_, address), *_ = socket.getaddrinfo(self.host, self.port)
            if self.api_key is None and not ipaddress.ip_address(address[0]).is_loopback:
                raise RequestError(
                    f"{self.host} is not a loopback address, so it needs an API key: "
                    "set ROLLOUT_API_KEY, or pass --api-key"
                )
            listener = socket.create_server(address, family=family, backlog=BACKLOG)
        except (OSError, UnicodeError) as error:
            raise RequestError(f"cannot listen on {self.host}:{self.port}: {error}") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        return listener
