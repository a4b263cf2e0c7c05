"""CUDA graphs of the forward pass for decode steps: one per padded batch size and variant."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rollout.engine.execution.inputs import Inputs
from rollout.engine.scheduling.scheduler import Limits
from rollout.kernels.layout import CHUNK_PAGES, PAGE

_MAX_ROWS = 1024  # A larger step takes longer on the GPU than its launches on the host.


class Staged(NamedTuple):
    """A forward pass whose inputs have been copied to their fixed addresses."""

    forward: Callable[[], Tensor]
    variant: int  # Steps of one size and variant launch the same kernels.


def warmup_batches(limits: Limits, has_adapters: bool) -> list[Inputs]:
    """Dummy steps of every size, largest first, with and without a prefix for cascade attention.

    The sizes are whole matmul tiles, as a tile that is taller than its matrix loads slowly.
    """
    most = min(limits.entries, _MAX_ROWS)
    sizes = (1, 16, 32, *range(64, most, 64))
    starts = {0, min(CHUNK_PAGES * PAGE, limits.length) - 1}
    return [
        replace(Inputs.idle(len(limits.groups), [1] * size, start), has_lora=has_lora)
        for size in (most, *(size for size in reversed(sizes) if size < most))
        for start in starts
        for has_lora in {False, has_adapters}
    ]


class CudaGraphs:
    def __init__(self, stage: Callable[[Inputs], Staged], steps: list[Inputs]) -> None:
        self._stage = stage
        self._captured: dict[tuple[int, int], tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        pool = torch.cuda.graph_pool_handle()  # Only one graph runs at a time.
        for inputs in steps:
            forward, variant = stage(inputs)
            if (inputs.tokens, variant) not in self._captured:
                self._captured[inputs.tokens, variant] = self._capture(forward, pool)
        self.sizes = sorted({size for size, _ in self._captured})

    def covers(self, inputs: Inputs) -> bool:
        return inputs.is_decode and inputs.tokens <= self.sizes[-1]

    def run(self, inputs: Inputs) -> Tensor:
        """The result is valid until the next call."""
        size = self.sizes[bisect_left(self.sizes, inputs.tokens)]
        staged = self._stage(inputs.padded(size))
        graph, hidden = self._captured[size, staged.variant]
        graph.replay()
        return hidden[: inputs.tokens]

    def _capture(
        self, forward: Callable[[], Tensor], pool: Any
    ) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        forward()  # Kernels are loaded and bit-checked here, as neither is allowed in a capture.
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which syncs the device and would fail other threads' CUDA calls.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return graph, forward()
        finally:
            graph.capture_end()
