"""The sequences that wait for a row, in order of their rank."""

import heapq
from collections.abc import Iterator

from rollout.engine.sequence import Rank, Sequence


class Queue:
    def __init__(self) -> None:
        self._sequences: dict[Rank, Sequence] = {}
        self._heap: list[Rank] = []  # A rank that has been removed stays until it comes first.

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        """In no special order."""
        return iter(self._sequences.values())

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.rank] = sequence
        heapq.heappush(self._heap, sequence.rank)

    def discard(self, sequence: Sequence) -> None:
        if self._sequences.get(sequence.rank) is sequence:
            del self._sequences[sequence.rank]
        if not self._sequences:
            self._heap.clear()

    def pop(self) -> Sequence:
        while (rank := heapq.heappop(self._heap)) not in self._sequences:
            pass
        return self._sequences.pop(rank)
