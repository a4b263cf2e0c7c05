"""The adapters on the device: a slot for each, beside every linear layer.

They lie in the KV region, and come back from the host when it wakes. So they outlast any sleep.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.adapters import Joined, linear_parts
from rollout.engine.execution.regions import Carver
from rollout.engine.models.layers import Decoder
from rollout.engine.options import Options
from rollout.kernels.layout import LowRank
from rollout.weights.low_rank import padded_rank
from rollout.weights.store import WeightStore

OwnRows = Callable[[Tensor], slice | NDArray[np.int64]]
"""The rows of a weight that this rank holds."""


class LoraPool:
    def __init__(
        self,
        carver: Carver,
        model: Decoder,
        layout: WeightStore,
        own_rows: OwnRows,
        options: Options,
    ) -> None:
        """`model` is whole, on the meta device."""
        self.slots = slots = options.max_adapters
        self.by_linear: dict[str, LowRank] = {}
        parts = linear_parts(model, layout)
        self._rows = {each.name: own_rows(each.weight) for each in model.linears}
        for linear in model.linears:
            outputs, inputs = linear.weight[self._rows[linear.name]].shape
            rank = padded_rank(len(parts[linear.name]) * options.max_adapter_rank)
            down = carver.take((slots, rank, inputs), options.dtype)
            up = carver.take((slots, outputs, rank), options.dtype)
            self.by_linear[linear.name] = LowRank(down, up, [0] * slots)
        self._stored: dict[int, Joined] = {}

    def store(self, slot: int, joined: Joined | None, *, is_awake: bool) -> None:
        """No step may be in flight."""
        self._stored.pop(slot, None)
        if joined is not None:
            self._stored[slot] = joined
            if is_awake:
                self._send(slot)

    def restore(self) -> None:
        for slot in self._stored:
            self._send(slot)

    def _send(self, slot: int) -> None:
        for name, (downs, ups, ranks) in self.by_linear.items():
            downs[slot].zero_(), ups[slot].zero_()
            ranks[slot] = 0
            if name in self._stored[slot]:
                down, up = self._stored[slot][name]
                ranks[slot] = len(down)
                downs[slot, : len(down)], ups[slot, :, : len(down)] = down, up[self._rows[name]]
