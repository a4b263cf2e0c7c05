"""The engine's two regions of memory, and what sleeping and waking do to them."""

import mmap
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress

import torch
from torch import Tensor

from rollout.engine.execution.regions import GpuRegion, HostRegion, make_room, open_region
from rollout.kernels.cuda import driver

WEIGHTS, KV_CACHE = TAGS = ("weights", "kv_cache")


class Memory:
    """The KV region also holds every other tensor that can be rebuilt: tables and scratch."""

    def __init__(self, weight_bytes: int, kv_bytes: int, device: torch.device) -> None:
        self._device, self._sizes = device, {WEIGHTS: weight_bytes, KV_CACHE: kv_bytes}
        self._host_copy: Tensor | None = None  # Kept between sleeps, as pinning is slow.
        make_room(weight_bytes + kv_bytes, device)
        with ExitStack() as regions:
            self.weights = regions.enter_context(closing(open_region(weight_bytes, device)))
            self.kv = regions.enter_context(closing(open_region(kv_bytes, device)))
            self._regions = regions.pop_all()

    def offload(self, *, save_weights: bool) -> None:
        """Frees the device, which must be idle. On a CPU the weights are on the host already."""
        if save_weights and isinstance(self.weights, GpuRegion):
            if self._host_copy is None:
                self._host_copy = _pinned(len(self.weights.data))
            self.weights.save(self._host_copy)
        self.release(TAGS)

    def release(self, tags: Collection[str]) -> None:
        """Undoes a `restore`, also one that failed. The device must be idle."""
        if KV_CACHE in tags:
            self.kv.release()
        if WEIGHTS in tags and isinstance(self.weights, GpuRegion):
            self.weights.release()

    def discard(self) -> None:
        """Frees both regions and the host's copy. The device must be idle."""
        self.kv.release()
        self.weights.release()
        self._unpin()

    def restore(self, tags: Collection[str]) -> None:
        """Backs these released regions again."""
        make_room(sum(self._sizes[tag] for tag in tags), self._device)
        if WEIGHTS in tags:
            self.weights.restore()
            if self._host_copy is not None:
                self.weights.data.copy_(self._host_copy, non_blocking=True)
        if KV_CACHE in tags:
            self.kv.restore()

    def on_host(self, size: int) -> Tensor:
        """Bytes that the device copies to and from directly. They last until `close`."""
        if self._device.type != "cuda":
            return self._regions.enter_context(closing(HostRegion(size))).data
        host = _pinned(size)
        self._regions.callback(lambda: driver.call("cuMemHostUnregister", host.data_ptr()))
        return host

    def close(self) -> None:
        self._regions.close()
        self._unpin()

    def _unpin(self) -> None:
        if self._host_copy is not None:
            driver.call("cuMemHostUnregister", self._host_copy.data_ptr())
            self._host_copy = None


def _pinned(size: int) -> Tensor:
    """Torch's own pinned memory would round the size up to a power of two, and never free it."""
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # Huge pages pin faster, where the system has them.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    host = torch.frombuffer(mapping, dtype=torch.uint8)
    host[:: mmap.PAGESIZE].zero_()  # Faults the pages in on every core; the driver would use one.
    driver.call("cuMemHostRegister", host.data_ptr(), size, 0)
    return host
