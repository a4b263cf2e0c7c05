"""Copies between the host and the device, without waiting for the work that is queued there.

Torch records an event when it frees pinned memory that one of its copies has used. After a device
error that throws in a destructor, which ends the process. So that memory is mostly avoided.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.cuda import driver

_UNPINNED_BYTES = 64 << 10  # CUDA queues a copy of up to this size together with its data.


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Returns the array's values on the device. The array may be changed afterwards."""
    host = torch.from_numpy(np.ascontiguousarray(array))
    return _sendable(host).to(device, non_blocking=True) if device.type == "cuda" else host.clone()


def upload_into(buffer: Tensor, array: NDArray[Any]) -> Tensor:
    """Like `upload`, at a fixed address: fills and returns the start of a flat buffer."""
    host = torch.from_numpy(array).flatten()
    front = buffer[: len(host)].copy_(_sendable(host) if buffer.is_cuda else host, True)
    return front.view(array.shape)


def download(tensor: Tensor) -> Tensor:
    """Keep the result until the current stream has finished, and read it only then."""
    if not tensor.is_cuda:
        return tensor
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    source, stream = tensor.contiguous(), torch.cuda.current_stream().cuda_stream
    if host.nbytes:
        driver.call("cuMemcpyDtoHAsync", host.data_ptr(), source.data_ptr(), host.nbytes, stream)
    return host


def _sendable(host: Tensor) -> Tensor:
    return host if host.nbytes <= _UNPINNED_BYTES else host.pin_memory()
