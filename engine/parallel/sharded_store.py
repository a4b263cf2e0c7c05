"""A layout whose tensors are spread over the ranks. Rank 0 writes and reads them as if whole."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.parallel.group import TPGroup
from rollout.engine.parallel.shard import Shards
from rollout.kernels.cuda.copies import upload
from rollout.weights.entry import row_count
from rollout.weights.low_rank import rows_of
from rollout.weights.store import WeightStore

_BYTES_AT_ONCE = 64 << 20


class ShardedStore(WeightStore):
    """Its targets are the whole model's, on the meta device."""

    def __init__(
        self, outline: WeightStore, shards: Shards, tensors: Mapping[int, Tensor], tp_group: TPGroup
    ) -> None:
        vars(self).update(vars(outline))
        self._shards, self._tensors, self._tp_group = shards, tensors, tp_group

    @property
    def device(self) -> torch.device:
        return next(iter(self._tensors.values())).device

    def write(self, name: str, first: int, rows: Tensor) -> None:
        for some in rows.split(max(_BYTES_AT_ONCE // rows[:1].nbytes, 1)):
            sent = some.to(self.device, self.dtype).reshape(len(some), -1).contiguous()
            self.spread(name, first, len(some), sent)
            first += len(some)

    def spread(self, name: str, first: int, count: int, rows: Tensor | None = None) -> None:
        """Rank 0 sends the rows to all, and each keeps its own."""
        with self._tp_group.collective_rpc_async("spread", name=name, first=first, count=count):
            own = self._own(name)
            rows = self._tp_group.broadcast(
                own.new_empty(count, own.shape[1]) if rows is None else rows
            )
            held, places = self._held(name, self._tp_group.rank, slice(first, first + count))
            own.index_copy_(0, places, rows.index_select(0, held))

    def read(self, name: str) -> Tensor:
        """Each rank in turn sends its rows."""
        own, shape, tp_group = self._own(name), tuple(self.shape(name) or ()), self._tp_group
        if self._shards.rows(self._whole(name), 0) is None:
            return own.view(shape)
        with tp_group.collective_rpc_async("read", name=name):
            whole = own.new_empty(row_count(shape), own.shape[1])
            for rank in range(tp_group.size):
                held, places = self._held(name, rank, slice(None))
                whole.index_copy_(0, held, tp_group.broadcast(own.index_select(0, places), rank))
        return whole.view(shape)

    def wait_for_copies(self) -> None:
        with self._tp_group.collective_rpc("wait_for_copies"):
            super().wait_for_copies()
        self._tp_group.check()

    def _whole(self, name: str) -> Tensor:
        view = self.view(name)
        assert view is not None
        return view if view._base is None else view._base

    def _own(self, name: str) -> Tensor:
        own = self._tensors[id(self._whole(name))]
        return own.view(row_count(own.shape), -1)

    def _held(self, name: str, rank: int, some: slice) -> tuple[Tensor, Tensor]:
        """Which of some of this name's rows a rank holds, and where in its tensor."""
        view = self.view(name)
        assert view is not None
        view = view[:, None] if view.ndim == 1 else view
        place = view.shape, view.stride(), int(view.storage_offset())
        places: NDArray[np.int64] = rows_of(*place).numpy()[some]
        held = np.arange(len(places))
        if (rows := self._shards.rows(self._whole(name), rank)) is not None:
            found = np.minimum(np.searchsorted(rows, places), len(rows) - 1)
            held = np.flatnonzero(rows[found] == places)
            places = found[held]
        first, second = upload(np.stack((held, places)), self.device)
        return first, second
