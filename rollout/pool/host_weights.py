"""The pool's own copy of the policy, in host memory. Every replica gets its weights from here,
so neither the trainer nor another replica has to be there when one is replaced."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rollout.engine.execution.stored import host_store
from rollout.engine.models.registry import build_model
from rollout.kernels.cuda import driver
from rollout.weights.checksums import checksums
from rollout.weights.entry import row_count
from rollout.weights.spec import Part, WeightSpec


class HostWeights:
    def __init__(self, config: Any, dtype: torch.dtype, fp8_weights: bool) -> None:
        self.model = build_model(config, dtype, fp8_weights=fp8_weights)
        with torch.inference_mode(False):  # The tensors outlive the caller's mode.
            self._region, self.store = host_store([_stacked(each) for each in self.model.specs])
            self._views = {name: self.store.read(name) for name in self.store.targets}
        self._pinned_for: torch.device | None = None

    def pin(self, device: torch.device) -> None:
        """Lets a GPU read and write the copy at the speed of its bus."""
        data = self._region.data.zero_()  # Faults the pages in on every core.
        with driver.context_of(device):
            driver.call("cuMemHostRegister", data.data_ptr(), len(data), 0)
        self._pinned_for = device

    def tensors(self, names: Collection[str] | None = None) -> dict[str, Tensor]:
        return {name: each for name, each in self._views.items() if names is None or name in names}

    def checksums(self) -> dict[str, str]:
        """As a replica's would be."""
        return checksums(
            self._views, self.store.dtype, weight_dtype="fp8" if self.model.fp8_weights else "auto"
        )

    def close(self) -> None:
        if self._pinned_for is not None:
            with driver.context_of(self._pinned_for):
                driver.call("cuMemHostUnregister", self._region.data.data_ptr())
        self._region.close()


def _stacked(spec: WeightSpec) -> WeightSpec:
    """No kernel reads this copy, so each part can be one run of bytes, which copies fastest.
    The replicas quantise for themselves."""
    start, parts = 0, {}
    for name, (shape, _) in spec.parts.items():
        parts[name] = Part(shape, [range(start, start + row_count(shape))])
        start += row_count(shape)
    return replace(spec, parts=parts, fp8=False)
