"""The server's settings and its socket, which are checked before the model is loaded."""

import ipaddress
import re
import socket
from dataclasses import dataclass, field
from typing import Final, Literal

from rollout import RequestError, checks

BACKLOG = 4096  # A trainer opens a connection for each sample, all at once.
# vLLM's names for them, which its clients read and quote in their advice.
LOGPROBS_MODES: Final[dict[str, Literal["tempered", "raw", "filtered"]]] = {
    "tempered_logprobs": "tempered",
    "raw_logprobs": "raw",
    "processed_logprobs": "filtered",
}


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
    logprobs_mode: str = "tempered_logprobs"
    raw_input_logprobs: bool = False
    parse_reasoning: bool = False
    return_sampling_mask: bool = False
    enable_return_routed_experts: bool = False
    vllm_version: str | None = None

    def __post_init__(self) -> None:
        checks.number("--port", self.port, 0, 65_535)
        checks.integer("--max-body-bytes", self.max_body_bytes, 1)
        checks.number("--transfer-timeout", self.transfer_timeout, 0.001, 86_400)
        checks.number("--health-timeout", self.health_timeout, 0.001, 86_400)
        key = self.api_key
        if key is not None and (len(key) < 16 or not all("!" <= each <= "~" for each in key)):
            raise RequestError("the API key must be 16 or more ASCII characters, with no spaces")
        checks.choice("--logprobs-mode", self.logprobs_mode, tuple(LOGPROBS_MODES))
        if self.return_sampling_mask and self.logprobs_mode != "processed_logprobs":
            raise RequestError("--return-sampling-mask needs --logprobs-mode processed_logprobs")
        if not re.fullmatch(r"\d{1,4}\.\d{1,4}(\.\d{1,4})?", release := self.dialect_version):
            raise RequestError(f"--vllm-version must be a release such as 0.35.0, not {release!r}")

    @property
    def dialect_version(self) -> str:
        """The release of vLLM whose routes these are."""
        return "0.35.0" if self.vllm_version is None else self.vllm_version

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
