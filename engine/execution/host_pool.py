"""The host tier's memory, and the stream that copies pages and states to it and from it."""

from collections import deque

import torch
from torch import Tensor

from rollout.engine.cache.host import Batch, Transfer
from rollout.engine.execution.scratch import Scratch
from rollout.engine.parallel.group import TPGroup


class HostPool:
    """A page lies in a piece for each layer, which a kernel gathers so that one copy moves it."""

    def __init__(self, memory: Tensor, scratch: Scratch, tp_group: TPGroup) -> None:
        self._staging, self._states = scratch.staged_page, scratch.states
        self._blocks, self._tp_group = memory.view(-1, len(self._staging)), tp_group
        pools = [pool.view(torch.int64) for pool in scratch.pools_by_page()]
        parts = self._staging.view(torch.int64).split([pool[0].numel() for pool in pools])
        self._pools = [(a, part.view(a.shape[1:])) for a, part in zip(pools, parts, strict=True)]
        self._stream = torch.cuda.Stream(priority=-1) if self._staging.is_cuda else None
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
            if kind == "state":
                pieces = self._states.slots[number].split(len(self._staging))
                by_block = zip(pieces, blocks, strict=True)
                path = [(piece, self._blocks[block, : len(piece)]) for piece, block in by_block]
            else:
                path = [(pool[number], part) for pool, part in self._pools]
                path.append((self._staging, self._blocks[blocks[0]]))
            for source, target in [pair[::-1] for pair in reversed(path)] if is_load else path:
                target.copy_(source, non_blocking=True)
