"""Weights that are spread over the ranks. Rank 0 writes and reads them as if they were whole."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from rollout.engine.parallel.group import TPGroup
from rollout.kernels.cuda.copies import upload
from rollout.weights.entry import row_count
from rollout.weights.spec import WeightSpec
from rollout.weights.store import Allocate, WeightStore

_BYTES_AT_ONCE = 64 << 20


class ShardedStore(WeightStore):
    def __init__(self, specs: Sequence[WeightSpec], allocate: Allocate, tp_group: TPGroup) -> None:
        super().__init__(specs, allocate, tp_group.size)
        self._tp_group = tp_group

    def write(self, name: str, first: int, rows: Tensor) -> None:
        for some in rows.split(max(_BYTES_AT_ONCE // rows[:1].nbytes, 1)):
            sent = some.to(self._own(name)).reshape(len(some), -1).contiguous()
            self.spread(name, first, len(some), sent)
            first += len(some)

    def spread(self, name: str, first: int, count: int, rows: Tensor | None = None) -> None:
        """Rank 0 sends the rows to all, and each keeps its own."""
        with self._tp_group.collective_rpc_async("spread", name=name, first=first, count=count):
            own = self._own(name)
            rows = self._tp_group.broadcast(
                own.new_empty(count, own.shape[1]) if rows is None else rows
            )
            held, local = self._held(name, self._tp_group.rank, slice(first, first + count))
            own.index_copy_(0, local, rows.index_select(0, held))

    def read(self, name: str) -> Tensor:
        """Each rank in turn sends its rows."""
        (spec, part), own, tp_group = self._parts[name], self._own(name), self._tp_group
        if self[spec].shape == spec.shape:
            return super().read(name)
        with tp_group.collective_rpc_async("read", name=name):
            whole = own.new_empty(row_count(part.shape), own.shape[1])
            for rank in range(tp_group.size):
                held, local = self._held(name, rank, slice(None))
                whole.index_copy_(0, held, tp_group.broadcast(own.index_select(0, local), rank))
        return whole.view(part.shape)

    def wait_for_copies(self) -> None:
        with self._tp_group.collective_rpc("wait_for_copies"):
            super().wait_for_copies()
        self._tp_group.check()

    def _own(self, name: str) -> Tensor:
        own = self[self._parts[name][0]]
        return own.view(row_count(own.shape), -1)

    def _held(self, name: str, rank: int, some: slice) -> tuple[Tensor, Tensor]:
        """Which of some of this name's rows a rank holds, and at which rows of its own tensor."""
        spec, part = self._parts[name]
        rows = np.concatenate([np.arange(run.start, run.stop, run.step) for run in part.rows])
        expert, row = np.divmod(rows[some], sum(section.rows for section in spec.shard))
        own = spec.rank_rows(rank, self._tp_group.size)
        held = np.flatnonzero(np.isin(row, own))
        local = expert[held] * len(own) + np.searchsorted(own, row[held])
        first, second = upload(np.stack((held, local)), self.device)
        return first, second
