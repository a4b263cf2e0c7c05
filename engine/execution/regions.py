"""Memory that can go back to the system and return at the same address.

Tensors and CUDA graphs over a region stay valid across a release. Its contents do not.
"""

import math
import mmap
from typing import Protocol

import torch
from torch import Tensor

from rollout.kernels.cuda import driver

_ALIGNMENT = 256
_PIECE_BYTES = 1 << 30  # The driver finds a round size at once, and an odd one page by page.
_MAPPING_BYTES = 256 << 20  # A bound on what the driver needs besides, for its page tables.


class Region(Protocol):
    """It starts out backed by memory. Repeating a call is harmless."""

    data: Tensor  # uint8

    def release(self) -> None: ...
    def restore(self) -> None: ...
    def close(self) -> None: ...


def open_region(size: int, device: torch.device) -> Region:
    return GpuRegion(size, device) if device.type == "cuda" else HostRegion(size)


def make_room(size: int, device: torch.device) -> None:
    """Raises unless regions of this size fit. Trying would fill the GPU for a moment."""
    if device.type != "cuda" or size == 0:
        return
    if torch.cuda.mem_get_info(device)[0] < size + _MAPPING_BYTES:
        torch.cuda.empty_cache()  # Torch keeps the blocks that the trainer has freed.
        if (free := torch.cuda.mem_get_info(device)[0]) < size:
            raise torch.OutOfMemoryError(f"{device} has {free} bytes free, not {size}")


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
        self._pieces = [
            slice(start, min(start + _PIECE_BYTES, self._size))
            for start in range(0, self._size, _PIECE_BYTES)
        ]
        # The pieces that are backed, by their starts, each with any copy of it that is under way.
        self._backed: dict[int, torch.cuda.Event | None] = {}
        try:
            self.restore()
        except BaseException:
            self.close()
            raise
        self.data = driver.bytes_at(self._address, size, device)

    def save(self, host: Tensor) -> None:
        """Starts a copy to pinned memory. `release` frees each piece as soon as it has arrived."""
        for piece in self._pieces:
            host[piece].copy_(self.data[piece], non_blocking=True)
            self._backed[piece.start] = torch.cuda.current_stream().record_event()

    def release(self) -> None:
        for piece in self._pieces:
            if piece.start in self._backed:
                if (copied := self._backed[piece.start]) is not None:
                    copied.synchronize()
                driver.call("cuMemUnmap", self._address + piece.start, piece.stop - piece.start)
                del self._backed[piece.start]

    def restore(self) -> None:
        for piece in self._pieces:
            if piece.start in self._backed:
                continue
            address, size = self._address + piece.start, piece.stop - piece.start
            memory = driver.call("cuMemCreate", size, self._kind, 0)
            try:
                driver.call("cuMemMap", address, size, 0, memory, 0)
                self._backed[piece.start] = None
                driver.call("cuMemSetAccess", address, size, [self._access], 1)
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
