"""The adapters on the device: a slot for each, beside every linear layer.

They lie in the KV region, and come back from the host when it wakes. So they outlast any sleep.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.adapters import Joined, linear_parts
from rollout.engine.execution.regions import Carver
from rollout.engine.models.layers import Decoder
from rollout.engine.options import Options
from rollout.engine.scheduling.plan import Plan
from rollout.engine.task import Task
from rollout.kernels.cuda.copies import upload_into
from rollout.kernels.layout import LowRank
from rollout.weights.layout import Layout
from rollout.weights.low_rank import padded_rank

OwnRows = Callable[[Tensor], slice | NDArray[np.int64]]
"""The rows of a weight that this rank holds."""


class LoraPool:
    def __init__(
        self, carver: Carver, model: Decoder, layout: Layout, own_rows: OwnRows, options: Options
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
        self._row_slots = np.full(options.max_running, slots, np.int32)  # `slots` is none.
        self._sent_slots = carver.take(self._row_slots.shape, torch.int32)
        self._stored: dict[int, Joined] = {}

    def store(self, slot: int, joined: Joined | None, *, is_awake: bool) -> None:
        """No step may be in flight."""
        self._stored.pop(slot, None)
        if joined is not None:
            self._stored[slot] = joined
            if is_awake:
                self._send(slot)

    def restore(self) -> None:
        upload_into(self._sent_slots, self._row_slots)
        for slot in self._stored:
            self._send(slot)

    def admit(self, plan: Plan[Task]) -> None:
        for row, job, _ in plan.admitted:
            self._row_slots[row] = job.task.adapter.slot if job.task.adapter else self.slots
        upload_into(self._sent_slots, self._row_slots)

    def is_used_by(self, rows: NDArray[np.int64]) -> bool:
        return bool((self._row_slots[rows] < self.slots).any())

    def slots_of(self, rows: Tensor) -> Tensor:
        return self._sent_slots.index_select(0, rows)

    def _send(self, slot: int) -> None:
        for name, (downs, ups, ranks) in self.by_linear.items():
            downs[slot].zero_(), ups[slot].zero_()
            ranks[slot] = 0
            if name in self._stored[slot]:
                down, up = self._stored[slot][name]
                ranks[slot] = len(down)
                downs[slot, : len(down)], ups[slot, :, : len(down)] = down, up[self._rows[name]]
