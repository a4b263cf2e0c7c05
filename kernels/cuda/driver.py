"""The CUDA driver calls that torch does not offer."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def bindings() -> Any:
    """Imported on use, so that a CPU machine does not need the package."""
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: object) -> Any:
    """Calls a driver function and returns its first result, if it has one."""
    status, *results = getattr(bindings(), name)(*arguments)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise torch.OutOfMemoryError(f"{name} failed: the GPU is out of memory")
    if status.name != "CUDA_SUCCESS":
        raise RuntimeError(f"{name} failed: {status.name}")
    return results[0] if results else None


@contextmanager
def context_of(device: torch.device) -> Iterator[None]:
    """Makes torch's context for the device current, whichever thread this is."""
    torch.cuda.mem_get_info(device)  # Has torch create the context, so that it outlives this.
    handle = call("cuDeviceGet", device.index)
    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", handle))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")
        call("cuDevicePrimaryCtxRelease", handle)


def bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    """A uint8 tensor over device memory that torch does not own."""
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 3}
    with torch.inference_mode(False):
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


def handle_bytes(handle: Any) -> memoryview:
    """The 64 bytes of an IPC handle, to read or to write."""
    return memoryview((ctypes.c_char * 64).from_address(handle.getPtr())).cast("B")
