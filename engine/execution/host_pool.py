"""The host tier's memory, and the stream that copies pages and states to it and from it."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from rollout.engine.cache.host import Batch, Transfer
from rollout.engine.execution.kv_pool import KVPool
from rollout.engine.execution.state_pool import StatePool
from rollout.engine.parallel.group import TPGroup


class HostPool:
    """A page lies in a piece for each layer, which a kernel gathers so that one copy moves it."""

    def __init__(
        self, memory: Tensor, pools: Sequence[KVPool], states: StatePool, tp_group: TPGroup
    ) -> None:
        """A block has a page of each pool: the policy's, and then any draft head's."""
        sizes = [each.page_bytes for each in pools]
        self._states, self._tp_group = states, tp_group
        self._blocks = memory.view(-1, sum(sizes)).split(sizes, 1)
        self._pools = [(each.staging_pairs(), each.staged_page) for each in pools]
        self._stream = torch.cuda.Stream(priority=-1) if states.slots.is_cuda else None
        self._unawaited: deque[torch.cuda.Event] = deque()

    def running(self) -> int:
        """How many batches have not ended."""
        return sum(not event.query() for event in self._unawaited)

    def transfer(self, batch: Batch) -> None:
        with self._tp_group.collective_rpc_async("transfer", batch=batch):
            if self._stream is None:
                self._copy(batch.transfers)
            else:
                self._launch(batch, self._stream)
            self._states.copy(batch.state_copies)

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def _launch(self, batch: Batch, own: torch.cuda.Stream) -> None:
        steps = torch.cuda.current_stream()
        if batch.transfers:
            own.wait_stream(steps)
            with torch.cuda.stream(own):
                self._copy(batch.transfers)
            self._unawaited.append(own.record_event())
        while len(self._unawaited) > batch.unawaited:
            steps.wait_event(self._unawaited.popleft())

    def _copy(self, transfers: list[Transfer]) -> None:
        for is_load, kind, number, blocks in transfers:
            path: list[tuple[Tensor, Tensor]] = []  # The copies that save it.
            if kind == "state":
                host = self._blocks[0]
                pieces = zip(self._states.slots[number].split(host.shape[1]), blocks, strict=True)
                path += [(piece, host[block, : len(piece)]) for piece, block in pieces]
            else:
                for (pairs, staged), host in zip(self._pools, self._blocks, strict=True):
                    path += [(pool[number], part) for pool, part in pairs]
                    path.append((staged, host[blocks[0]]))
            for source, target in [pair[::-1] for pair in reversed(path)] if is_load else path:
                target.copy_(source, non_blocking=True)
