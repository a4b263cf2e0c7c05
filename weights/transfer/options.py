"""A sender's options, checked."""

import torch

from rollout import checks
from rollout.errors import RequestError
from rollout.rpc.address import host_of
from rollout.weights.transfer.transports.registry import TRANSPORTS


class LinkOptions:
    def __init__(
        self,
        addresses: list[str],
        transport: str,
        device: torch.device | str | int | None,
        bucket_bytes: int,
        timeout: float,
        secret: str | None,
    ) -> None:
        self.hosts = [host_of(address, secret) for address in addresses]
        if len(set(addresses)) < len(addresses):
            raise RequestError(f"an address is given twice in {addresses}")
        self.addresses, self.secret = addresses, secret
        self.transport = checks.choice("transport", transport, tuple(TRANSPORTS))
        self.device = _bucket_device(transport, device) if addresses else torch.device("cpu")
        self.bucket_bytes = checks.integer("bucket_bytes", bucket_bytes, 256) // 256 * 256
        self.timeout = checks.number("timeout", timeout, 0.001, 86_400)


def _bucket_device(transport: str, device: torch.device | str | int | None) -> torch.device:
    if not TRANSPORTS[transport].needs_gpu:
        if device is not None and str(device) != "cpu":
            raise RequestError(f"{transport!r} goes through host memory, so it takes no device")
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RequestError(f'transport={transport!r} needs a GPU, and there is none; use "gloo"')
    try:
        with torch.cuda.device(device):
            return torch.device("cuda", torch.cuda.current_device())
    except (RuntimeError, ValueError) as error:
        raise RequestError(f"device={device!r} is not a GPU of this process: {error}") from error
