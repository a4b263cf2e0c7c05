"""CUDA graphs of the forward pass for decode steps, one per padded batch size."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rollout.engine.execution.inputs import Inputs

Stage = Callable[[Inputs], Callable[[], Tensor]]
"""Copies inputs to their fixed addresses, and returns the forward pass that reads them."""

_MAX_ROWS = 1024  # Beyond this the device hides the launches anyway.


def batch_sizes(max_rows: int) -> list[int]:
    """Whole matmul tiles, as a tile that is partly outside its matrix loads slower."""
    most = min(max_rows, _MAX_ROWS)
    return [size for size in (1, 16, 32, 64, *range(128, most, 128)) if size < most] + [most]


class Graphs:
    def __init__(self, stage: Stage, max_rows: int) -> None:
        self._stage = stage
        self.sizes = batch_sizes(max_rows)
        # The graphs share one pool, largest first: only one runs at a time.
        pool = torch.cuda.graph_pool_handle()
        self._captured = {size: self._capture(size, pool) for size in reversed(self.sizes)}

    def covers(self, inputs: Inputs) -> bool:
        return inputs.is_decode and inputs.tokens <= self.sizes[-1]

    def run(self, inputs: Inputs) -> Tensor:
        """The result is valid until the next call."""
        size = self.sizes[bisect_left(self.sizes, inputs.tokens)]
        self._stage(inputs.padded(size))
        graph, hidden = self._captured[size]
        graph.replay()
        return hidden[: inputs.tokens]

    def _capture(self, size: int, pool: Any) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        forward = self._stage(Inputs.idle([1] * size))
        forward()  # Loads the kernels, which a capture may not.
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which stops the whole device and would fail other threads' calls.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            return graph, forward()
        finally:
            graph.capture_end()
