"""A sender's options, checked."""

from dataclasses import dataclass

import torch

from rollout import checks
from rollout.errors import RequestError
from rollout.weights.transfer.address import host_of
from rollout.weights.transfer.transports.registry import TRANSPORTS


@dataclass(frozen=True)
class LinkOptions:
    addresses: list[str]
    transport: str
    device: torch.device
    bucket_bytes: int
    timeout: float
    secret: str | None


def link_options(
    addresses: list[str],
    transport: str,
    device: torch.device | str | int | None,
    bucket_bytes: int,
    timeout: float,
    secret: str | None,
) -> LinkOptions:
    for address in addresses:
        host_of(address, secret)
    if len(set(addresses)) < len(addresses):
        raise RequestError(f"an address is given twice in {addresses}")
    return LinkOptions(
        addresses=addresses,
        transport=checks.choice("transport", transport, tuple(TRANSPORTS)),
        device=_bucket_device(transport, device) if addresses else torch.device("cpu"),
        bucket_bytes=checks.integer("bucket_bytes", bucket_bytes, 256) // 256 * 256,
        timeout=checks.number("timeout", timeout, 0.001, 86_400),
        secret=secret,
    )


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
