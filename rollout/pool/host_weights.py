"""The pool's own copy of the policy, in host memory. Every replica gets its weights from here,
so neither the trainer nor another replica has to be there when one is replaced."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from rollout.engine.execution.regions import Carver, HostRegion
from rollout.engine.execution.stored import declare
from rollout.engine.models.registry import build_model
from rollout.kernels.cuda import driver
from rollout.weights.store import WeightStore


class HostWeights:
    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        sizer = Carver()
        self.outline = declare(config, sizer, dtype)
        with torch.inference_mode(False):  # The tensors outlive the caller's mode.
            self._region = HostRegion(sizer.size)
            carver = Carver(self._region)
            self.store: WeightStore = _Contiguous(lambda shape: carver.take(shape, dtype))
            build_model(config, self.store)
        self._pinned_for: torch.device | None = None

    def pin(self, device: torch.device) -> None:
        """Lets a GPU read and write the copy at the speed of its bus."""
        data = self._region.data.zero_()  # Faults the pages in on every core.
        with driver.context_of(device):
            driver.call("cuMemHostRegister", data.data_ptr(), len(data), 0)
        self._pinned_for = device

    def tensors(self, names: Collection[str] | None = None) -> dict[str, Tensor]:
        targets = self.store.targets
        return {name: each for name, each in targets.items() if names is None or name in names}

    def close(self) -> None:
        if self._pinned_for is not None:
            with driver.context_of(self._pinned_for):
                driver.call("cuMemHostUnregister", self._region.data.data_ptr())
        self._region.close()


class _Contiguous(WeightStore):
    """No kernel reads these tensors, so each can be one run of bytes, which copies fastest."""

    def interleaved(self, even: str, odd: str, height: int, *rest: int) -> Tensor:
        return self.stacked({even: height, odd: height}, *rest)

    def interleaved_halves(self, name: str, height: int, width: int) -> Tensor:
        return self.single(name, 2 * height, width)
