"""Memory that can go back to the system and return at the same address.

Tensors and CUDA graphs over a region stay valid across a release. Its contents do not.
"""

import math
import mmap
from typing import Protocol

import torch
from torch import Tensor

from rollout.kernels import driver

_ALIGNMENT = 256


class Region(Protocol):
    """It starts out backed by memory. Repeating a call is harmless."""

    data: Tensor  # uint8

    def release(self) -> None: ...
    def restore(self) -> None: ...
    def close(self) -> None: ...


def open_region(size: int, device: torch.device) -> Region:
    return GpuRegion(size, device) if device.type == "cuda" else HostRegion(size)


class HostRegion:
    """An anonymous mapping. The system backs a page when it is first written."""

    def __init__(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.data = torch.frombuffer(self._mapping, dtype=torch.uint8)

    def release(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def restore(self) -> None:
        """Writing is enough."""

    def close(self) -> None:
        self.release()  # The addresses go when the last tensor over them does.


class GpuRegion:
    """A reserved range of addresses. Use it on a thread where the device is current."""

    def __init__(self, size: int, device: torch.device) -> None:
        cuda = driver.bindings()
        self._kind = cuda.CUmemAllocationProp()
        self._kind.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._kind.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        self._kind.location.id = device.index
        self._access = cuda.CUmemAccessDesc()
        self._access.location = self._kind.location
        self._access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE

        minimum = cuda.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        unit = driver.call("cuMemGetAllocationGranularity", self._kind, minimum)
        self._size = -(-size // unit) * unit
        self._address = int(driver.call("cuMemAddressReserve", self._size, 0, 0, 0))
        self._backed = False
        try:
            self.restore()
        except BaseException:
            self.close()
            raise
        self.data = driver.bytes_at(self._address, size, device)

    def release(self) -> None:
        if self._backed:
            driver.call("cuMemUnmap", self._address, self._size)
            self._backed = False

    def restore(self) -> None:
        if self._backed:
            return
        try:
            memory = driver.call("cuMemCreate", self._size, self._kind, 0)
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()  # Torch keeps the blocks that the trainer has freed.
            memory = driver.call("cuMemCreate", self._size, self._kind, 0)
        try:
            driver.call("cuMemMap", self._address, self._size, 0, memory, 0)
            self._backed = True
            driver.call("cuMemSetAccess", self._address, self._size, [self._access], 1)
        finally:
            driver.call("cuMemRelease", memory)  # The mapping keeps it alive.

    def close(self) -> None:
        self.release()
        if self._address:
            driver.call("cuMemAddressFree", self._address, self._size)
            self._address = 0


class Carver:
    """Cuts tensors from a region one after another. Without one it only adds up their sizes."""

    def __init__(self, region: Region | None = None) -> None:
        self._region = region
        self.size = 0

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        start, size = self.size, math.prod(shape) * dtype.itemsize
        self.size += -(-size // _ALIGNMENT) * _ALIGNMENT
        if self._region is None:
            return torch.empty(shape, dtype=dtype, device="meta")
        return self._region.data[start : start + size].view(dtype).view(shape)
