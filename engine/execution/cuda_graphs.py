"""CUDA graphs for decode steps. Each padded batch size has graphs of the model, which end in the
logits, and graphs of the sampler, which start from them."""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from rollout.engine.execution.inputs import Inputs
from rollout.engine.scheduling.scheduler import Limits
from rollout.kernels.layout import CHUNK_PAGES, PAGE

T = TypeVar("T", covariant=True)
_MAX_ROWS = 1024  # A larger step takes longer on the GPU than its launches on the host.


def batch_sizes(limits: Limits) -> list[int]:
    """They are whole matmul tiles, as a tile that is taller than its matrix loads slowly."""
    most = min(limits.entries, _MAX_ROWS)
    return [*(size for size in (1, 16, 32, *range(64, most, 64)) if size < most), most]


def warmup_batches(limits: Limits, has_adapters: bool) -> list[Inputs]:
    """Dummy steps of every size, largest first: with and without a prefix for cascade attention,
    a head's drafts, and adapters."""
    starts = {0, min(CHUNK_PAGES * PAGE, limits.length) - 1}
    return [
        replace(Inputs.idle(len(limits.groups), [1] * size, start, width), has_lora=has_lora)
        for size in reversed(batch_sizes(limits))
        for start in starts
        for width in {1, 1 + limits.has_draft_head}
        for has_lora in {False, has_adapters}
    ]


class Staged(Protocol[T]):
    """Work whose inputs have been copied to their fixed addresses."""

    @property
    def launch(self) -> Callable[[], T]: ...

    @property
    def variant(self) -> Hashable:
        """Launches of one variant have the same kernels and addresses, so they share a graph."""


class Launch(NamedTuple):
    """The plainest `Staged`."""

    launch: Callable[[], Any]
    variant: Hashable


class CudaGraphs:
    """All are captured as the engine starts: later, the trainer's threads may be using the GPU."""

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        # Each with its result, and its launch, which keeps alive whatever the graph uses.
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any, object]] = {}
        self._pool = torch.cuda.graph_pool_handle() if sizes else None  # One runs at a time.

    def padded_size(self, rows: int) -> int:
        at = bisect_left(self.sizes, rows)
        return self.sizes[at] if at < len(self.sizes) else rows

    def run(self, staged: Staged[T]) -> T:
        """Replays its graph if there is one. The result is valid until the next call."""
        if (captured := self._captured.get(staged.variant)) is None:
            return staged.launch()
        captured[0].replay()
        result: T = captured[1]
        return result

    def capture(self, staged: Staged[object]) -> None:
        if staged.variant in self._captured:
            return
        staged.launch()  # Kernels are loaded and bit-checked here, as a capture allows neither.
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which syncs the device and would fail other threads' CUDA calls.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            self._captured[staged.variant] = graph, staged.launch(), staged.launch
        finally:
            graph.capture_end()
