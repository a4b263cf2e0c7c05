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

    def write_stored(self, name: str, scales: bool, first: int, rows: Tensor) -> None:
        for some in rows.split(max(_BYTES_AT_ONCE // rows[:1].nbytes, 1)):
            sent = some.to(self._own(name, scales)).reshape(len(some), -1).contiguous()
            self.spread(name, scales, first, len(some), sent)
            first += len(some)

    def spread(
        self, name: str, scales: bool, first: int, count: int, rows: Tensor | None = None
    ) -> None:
        """Rank 0 sends the rows to all, and each keeps its own."""
        with self._tp_group.collective_rpc_async(
            "spread", name=name, scales=scales, first=first, count=count
        ):
            own, spec, rank = self._own(name, scales), self._parts[name][0], self._tp_group.rank
            width = spec.shape[-1] if spec.by_columns else own.shape[1]
            rows = self._tp_group.broadcast(own.new_empty(count, width) if rows is None else rows)
            if spec.by_columns:
                own[first : first + count] = rows.index_select(1, self._columns(spec, rank))
            else:
                held, local = self._held(name, rank, slice(first, first + count))
                own.index_copy_(0, local, rows.index_select(0, held))

    def read_stored(self, name: str, scales: bool) -> Tensor:
        """Each rank in turn sends its rows."""
        if self[spec := self._parts[name][0]].shape == spec.shape:
            return super().read_stored(name, scales)
        own, shape = self._own(name, scales), self._stored(name, scales)[1].shape
        with (tp_group := self._tp_group).collective_rpc_async(
            "read_stored", name=name, scales=scales
        ):
            whole = own.new_empty(row_count(shape), shape[-1] if spec.by_columns else own.shape[1])
            for rank in range(tp_group.size):
                if spec.by_columns:
                    columns = self._columns(spec, rank)
                    whole.index_copy_(1, columns, tp_group.broadcast(own.clone(), rank))
                else:
                    held, local = self._held(name, rank, slice(None))
                    whole.index_copy_(0, held, tp_group.broadcast(own.index_select(0, local), rank))
        return whole.view(shape)

    def wait_for_copies(self) -> None:
        with self._tp_group.collective_rpc("wait_for_copies"):
            super().wait_for_copies()
        self._tp_group.check()

    def _own(self, name: str, scales: bool) -> Tensor:
        own = self._stored(name, scales)[0]
        return own.view(row_count(own.shape), -1)

    def _columns(self, spec: WeightSpec, rank: int) -> Tensor:
        return upload(spec.rank_rows(rank, self._tp_group.size), self.device)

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
