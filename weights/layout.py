"""Where each checkpoint tensor lives inside the engine's own, partly fused, tensors."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor


class Layout:
    """A model declares its weights here, and gets the tensors that its kernels read.

    `targets` maps each of transformers' names to a view of those tensors. `ties` maps a name with
    no storage of its own to the name that it follows.
    """

    def __init__(self, allocate: Callable[[tuple[int, ...]], Tensor]) -> None:
        self._allocate = allocate
        self.targets: dict[str, Tensor] = {}
        self.ties: dict[str, str] = {}

    def single(self, name: str, *shape: int) -> Tensor:
        self.targets[name] = self._allocate(shape)
        return self.targets[name]

    def stacked(self, heights: Mapping[str, int], *rest: int) -> Tensor:
        """Several tensors, one below the other."""
        whole = self._allocate((sum(heights.values()), *rest))
        self.targets.update(zip(heights, whole.split(list(heights.values())), strict=True))
        return whole

    def interleaved(self, even: str, odd: str, height: int, *rest: int) -> Tensor:
        """Two tensors of one shape, in alternate rows."""
        whole = self._allocate((2 * height, *rest))
        self.targets.update({even: whole[0::2], odd: whole[1::2]})
        return whole

    def tied(self, name: str, leader: str) -> Tensor:
        self.ties[name] = leader
        return self.targets[leader]

    def wait_for_copies(self) -> None:
        """Waits for this thread's stream, so that its reads and writes of weights are over."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()

    @property
    def device(self) -> torch.device:
        return next(iter(self.targets.values())).device

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.targets.values())).dtype
