"""The host tier: copies of pages and snapshots in host memory, which outlast their eviction.

Transfers run in order on a stream of their own, beside the steps. They are launched in batches,
each just before a step and after all earlier ones. A step waits for a batch only if it reads what
that loads, or overwrites what that saves.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from rollout.engine.cache.spec import Prefix

ON_HOST = 0
"""As the page or slot of a match: only the host has it. No sequence is ever given number 0."""

Kind = Literal["page", "state"]
Key = bytes | Prefix  # Of a page, and of a snapshot.


class Transfer(NamedTuple):
    is_load: bool
    kind: Kind
    number: int  # Of the page or the state slot on the device.
    blocks: tuple[int, ...]  # On the host. A block is a page's size, so a state takes several.


class Batch(NamedTuple):
    transfers: list[Transfer]
    unawaited: int  # The next step waits for all but so many of the latest batches with transfers.
    state_copies: tuple[tuple[int, int], ...]  # Due now, though there is no step to make them.


class HostTier:
    """The least recently used copy goes first. With no blocks it does nothing."""

    def __init__(self, blocks: int = 0, blocks_per_state: int = 0) -> None:
        self.size, self._needed = blocks, {"page": 1, "state": blocks_per_state}
        self._free = list(range(blocks))
        self._blocks: OrderedDict[Key, tuple[int, ...]] = OrderedDict()
        self._tails: dict[bytes, set[bytes]] = {}  # Of the snapshots, by their tile's key.
        self._next: list[Transfer] = []
        self._wanted: dict[tuple[Kind, int], Transfer] = {}  # Loads, for the batch after the next.
        # Batches count from 1. These have each page's or slot's last, and its last with a load.
        self._touched: dict[tuple[Kind, int], int] = {}
        self._loaded: dict[tuple[Kind, int], int] = {}
        self._launched = self._awaited = 0
        self._told = -1  # A scheduler before this one may have left some running.

    def __contains__(self, key: Key) -> bool:
        return key in self._blocks

    def tails(self, tile_key: bytes) -> Iterable[bytes]:
        return self._tails.get(tile_key, ())

    def save(self, items: Sequence[tuple[Key, int]]) -> None:
        """Copies the pages and slots that it lacks, which launched steps must have written. Later
        ones are evicted first, as they are no use without the earlier ones."""
        room, fitting = self.size, []
        for key, number in items:
            kind: Kind = "state" if isinstance(key, Prefix) else "page"
            if (room := room - self._needed[kind]) < 0:
                break
            fitting.append((key, kind, number))
            if key in self._blocks:
                self._blocks.move_to_end(key)
        for key, kind, number in reversed(fitting):
            if key not in self._blocks:
                self._blocks[key] = self._take(self._needed[kind])
                self._queue(Transfer(False, kind, number, self._blocks[key]))
                if isinstance(key, Prefix):
                    self._tails.setdefault(key.tile_key, set()).add(key.tail)
            self._blocks.move_to_end(key)

    def load(self, key: Key, kind: Kind, number: int) -> None:
        """It follows the step that is being planned, which may still copy from that page or slot.
        So that step must not be given it."""
        self._wanted[kind, number] = Transfer(True, kind, number, self._blocks[key])

    def has_arrived(self, kind: Kind, numbers: Iterable[int], *, may_wait: bool) -> bool:
        """Whether the next step can read these. With `may_wait`, a load that has begun will do."""
        return all(
            number != ON_HOST
            and (kind, number) not in self._wanted
            and (may_wait or self._loaded.get((kind, number), 0) <= self._awaited)
            for number in numbers
        )

    def before_reading(self, kind: Kind, numbers: Iterable[int]) -> None:
        self._awaited = max([self._awaited, *(self._loaded.get((kind, n), 0) for n in numbers)])

    def before_writing(self, kind: Kind, number: int) -> None:
        if self._touched:
            self._awaited = max(self._awaited, self._touched.pop((kind, number), 0))

    def note_running(self, batches: int) -> None:
        """All but so many have ended, so waiting for them is free."""
        self._awaited = max(self._awaited, self._launched - batches)

    def take_batch(self, state_copies: tuple[tuple[int, int], ...]) -> Batch | None:
        transfers, self._next = self._next, []
        self._launched += bool(transfers)
        for transfer in self._wanted.values():
            self._queue(transfer)
        self._wanted.clear()
        if not (transfers or state_copies) and self._told == self._awaited:
            return None
        self._told = self._awaited
        return Batch(transfers, self._launched - self._awaited, state_copies)

    def forget(self) -> None:
        self._free += [block for blocks in self._blocks.values() for block in blocks]
        self._blocks.clear()
        self._tails.clear()

    def _queue(self, transfer: Transfer) -> None:
        self._next.append(transfer)
        self._touched[transfer.kind, transfer.number] = self._launched + 1
        if transfer.is_load:
            self._loaded[transfer.kind, transfer.number] = self._launched + 1

    def _take(self, count: int) -> tuple[int, ...]:
        while len(self._free) < count:
            key, blocks = self._blocks.popitem(last=False)
            self._free += blocks
            if isinstance(key, Prefix):
                self._tails[key.tile_key].remove(key.tail)
                if not self._tails[key.tile_key]:
                    del self._tails[key.tile_key]
        return tuple(self._free.pop() for _ in range(count))
