"""Host arrays to the device, without waiting for the work that is queued there."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Returns the array's values on the device. The array may be changed afterwards."""
    host = torch.from_numpy(np.ascontiguousarray(array))
    return (
        host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.clone()
    )


def upload_into(buffer: Tensor, array: NDArray[Any]) -> Tensor:
    """Like `upload`, at a fixed address: fills and returns the start of a flat buffer."""
    host = torch.from_numpy(array).flatten()
    front = buffer[: len(host)].copy_(host.pin_memory() if buffer.is_cuda else host, True)
    return front.view(array.shape)
