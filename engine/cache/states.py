"""The slots of the state pool: one for each running row, and snapshots in all the others.

A recurrent layer cannot go on from just any cached page. It needs a snapshot of its state, which
is a slot as some sequence left it, filed under that sequence's tokens.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.engine.cache.host import ON_HOST, HostTier
from rollout.engine.cache.spec import Prefix

STEPS_WITH_A_LAG = 4
LAG = 2 * STEPS_WITH_A_LAG - 2
"""Only the host sees a stop string, by when the device has run the rest of that turn and the next.
So such a row folds this many tokens late, which keeps its state at the stop within reach."""


class Snapshot(NamedTuple):
    slot: int
    length: int
    prefix: Prefix


class _Pending(NamedTuple):
    prefix: Prefix
    source: int | None = None  # The slot that it is to be a copy of.
    is_spent: bool = False


class StateSlots:
    """A snapshot of a running row is a copy, which is made before the step after the one that is
    being planned. One of a row that has ended is that row's own slot.

    An episode needs only its latest snapshot. So once a row goes on from where another ended, that
    snapshot is spent, as is the one of its own prompt. Spent ones are evicted first.
    """

    def __init__(self, count: int, rows: int, page_size: int, host: HostTier) -> None:
        self._host = host
        self.of_row = np.zeros(rows, np.int64)
        self._free, self._size = list(range(count, 0, -1)), page_size
        self._idle: OrderedDict[int, Prefix] = OrderedDict()  # The least recently used first.
        self._spent: dict[int, None] = {}  # Some of the idle ones, the oldest first.
        self._ends: set[int] = set()  # Idle ones where a row ended, and none has gone on yet.
        self._goes_on = [False] * rows  # Whether each row started from such an end.
        self._snapshots: dict[bytes, dict[bytes, Snapshot]] = {}  # By the two parts of `Prefix`.
        self._pending: dict[int, _Pending] = {}  # This step must not use or evict them.
        self._copies: list[tuple[int, int]] = []

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def begin_step(self) -> None:
        for slot, (prefix, source, is_spent) in self._pending.items():
            if source is not None:
                self._copies.append((source, slot))
            if is_spent:
                self._spent[slot] = None
            self._idle[slot] = prefix
        self._pending.clear()

    def take_copies(self) -> tuple[tuple[int, int], ...]:
        """What must be copied before the next step, in order: (from, to)."""
        copies, self._copies = tuple(self._copies), []
        return copies

    def matches(
        self, tile_keys: list[bytes], tokens: NDArray[np.int32], most: int
    ) -> Iterator[Snapshot]:
        """Those of at most so many of these tokens, the longest first. `tile_keys[n]` is the key of
        the first `n` tiles."""
        for tile in reversed(range(min(len(tile_keys), most // self._size + 1))):
            by_tail = self._snapshots.get(key := tile_keys[tile], {})
            if tails := {*by_tail, *self._host.tails(key)}:
                ahead = tokens[tile * self._size : most][: self._size].tobytes()
                for tail in sorted(filter(ahead.startswith, tails), reverse=True):
                    length = tile * self._size + len(tail) // tokens.itemsize
                    yield by_tail.get(tail) or Snapshot(ON_HOST, length, Prefix(key, tail))

    def is_pending(self, snapshot: Snapshot) -> bool:
        return snapshot.slot in self._pending

    def is_written(self, snapshot: Snapshot) -> bool:
        """Whether it is on the device, after the steps launched so far."""
        return snapshot.slot in self._idle and all(snapshot.slot != to for _, to in self._copies)

    def fetch(self, snapshot: Snapshot) -> None:
        """Keeps it until the next step. If only the host has it, a slot must be `available`."""
        if snapshot.slot == ON_HOST:
            self._file(snapshot := snapshot._replace(slot=self._take()))
            self._host.load(snapshot.prefix, "state", snapshot.slot)
        self._idle.pop(snapshot.slot, None)
        self._spent.pop(snapshot.slot, None)
        self._pending[snapshot.slot] = _Pending(snapshot.prefix)

    def admit(self, row: int, snapshot: Snapshot | None) -> None:
        """Call it only if a slot is `available`. The last one may be the snapshot's own."""
        self._goes_on[row] = snapshot is not None and snapshot.slot in self._ends
        if snapshot is not None:
            self._idle.move_to_end(snapshot.slot)
            self._ends.discard(snapshot.slot)
            self._spent.pop(snapshot.slot, None)
            if self._goes_on[row]:
                self._spent[snapshot.slot] = None
        slot = self.of_row[row] = self._take()
        if snapshot is not None and snapshot.slot != slot:
            self._copies.append((snapshot.slot, slot))

    def keep_copy(self, row: int, prefix: Prefix, length: int) -> None:
        if self.available and not self._has(prefix):
            self._file(Snapshot(slot := self._take(), length, prefix))
            self._pending[slot] = _Pending(prefix, int(self.of_row[row]), self._goes_on[row])

    def keep(self, row: int, prefix: Prefix, length: int) -> None:
        """The row gives up its slot."""
        if self._has(prefix):
            self.free(row)
        else:
            self._file(Snapshot(slot := int(self.of_row[row]), length, prefix))
            self._idle[slot] = prefix
            self._ends.add(slot)

    def free(self, row: int) -> None:
        self._free.append(int(self.of_row[row]))

    def forget(self) -> None:
        self._free += [*self._idle, *self._pending]
        for each in (self._idle, self._spent, self._ends, self._pending, self._snapshots):
            each.clear()
        self._copies.clear()

    def _has(self, prefix: Prefix) -> bool:
        return prefix.tail in self._snapshots.get(prefix.tile_key, ())

    def _file(self, snapshot: Snapshot) -> None:
        self._snapshots.setdefault(snapshot.prefix.tile_key, {})[snapshot.prefix.tail] = snapshot

    def _take(self) -> int:
        if self._free:
            slot = self._free.pop()
        else:
            tile_key, tail = self._idle.pop(slot := next(iter(self._spent or self._idle)))
            self._spent.pop(slot, None)
            self._ends.discard(slot)
            del self._snapshots[tile_key][tail]
            if not self._snapshots[tile_key]:
                del self._snapshots[tile_key]
        self._host.before_writing("state", slot)
        return slot
