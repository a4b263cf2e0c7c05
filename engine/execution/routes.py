"""Reports the experts that tokens went to. They are kept by slot, as KV is, and shared with it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.scheduling.plan import Plan
from rollout.kernels.cuda.copies import upload
from rollout.kernels.layout import PAGE, unroll
from rollout.sampling.draw import Draw


class Routed(NamedTuple):
    """For some lines of a step, the experts of the `counts` tokens before the drawn one."""

    lines: NDArray[np.int64]
    counts: NDArray[np.int64]
    experts: Any  # [tokens, layers, slots], as a tensor or as an array


class Routes:
    def __init__(self, pool: Tensor, rows: int) -> None:
        self._pool = pool.flatten(0, 1)
        self._is_wanted = np.zeros(rows, bool)
        self._has_reported = np.zeros(rows, bool)

    def admit(self, arrivals: Sequence[tuple[int, Draw, object]]) -> None:
        for row, draw, _ in arrivals:
            self._is_wanted[row], self._has_reported[row] = draw.params.return_experts, False

    def write(self, slots: Tensor, by_layer: list[Tensor]) -> None:
        self._pool.index_copy_(0, slots.long(), torch.stack(by_layer, 1).to(self._pool.dtype))

    def read(self, plan: Plan[Any]) -> Routed | None:
        """A row's first draw brings all its tokens so far, whichever step or row computed them."""
        lines = np.flatnonzero(self._is_wanted[plan.rows[plan.drawing]])
        if len(lines) == 0:
            return None
        entries = plan.drawing[lines]
        rows, ends = plan.rows[entries], plan.ends[entries]
        counts = np.where(self._has_reported[rows], 1, ends)
        self._has_reported[rows] = True
        line, nth = unroll(counts)
        positions = (ends - counts)[line] + nth
        slots = plan.pages[entries[line], positions // PAGE] * PAGE + positions % PAGE
        return Routed(lines, counts, self._pool.index_select(0, upload(slots, self._pool.device)))
