"""What each running row holds: its pages in each cache group, and any recurrent state."""

from dataclasses import replace
from itertools import islice, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.engine.cache.host import ON_HOST, HostTier, Key
from rollout.engine.cache.pages import PagePool
from rollout.engine.cache.prefix import Match, PrefixCache, group_key
from rollout.engine.cache.spec import CacheGroups, Prefix
from rollout.engine.cache.states import Snapshot, StateSlots


class Admission(NamedTuple):
    cached_tokens: int  # How many leading tokens need no computing.
    copies: list[tuple[int, int]]  # Pages to copy before the step: (from, to).


class Remains(NamedTuple):
    """Of a row that has been given up."""

    pages: list[list[int]]  # By group. They are held until `release`.
    keys: list[bytes]  # Of its full tiles, if they are in the cache.


class CacheManager:
    """In each group a row holds the pages of one run of tiles. The rest of its table is stale, and
    no kernel reads it.

    A group without a window gets the pages for a whole prompt at admission. One with a window gets
    them step by step, and frees those that the window has left.

    With recurrent layers a row starts from a snapshot, and shares the pages beyond it while it
    computes their tokens again. Snapshots are taken at a prompt's last token, at a sequence's end,
    and where a request parts from the cached pages, as others are then likely to.

    A row that is given up is saved to the host tier. What a waiting sequence matches there is
    fetched back into the prefix cache, and then it is admitted like any other.
    """

    def __init__(
        self,
        groups: CacheGroups,
        rows: int,
        max_length: int,
        pages: int,
        page_size: int,
        state_slots: int,
        host: HostTier,
    ) -> None:
        self.pool, self.host = PagePool(pages, host), host
        self.prefixes = PrefixCache(
            self.pool, host, page_size, lambda position: self._first_tiles(position)[:, 0].tolist()
        )
        self.states = StateSlots(state_slots, rows, page_size, host) if state_slots else None
        self._groups, self._size = groups, page_size
        self._windows = np.array([[window or max_length] for window in groups.windows])
        self._tables = np.zeros((len(groups), rows, -(-max_length // page_size)), np.int32)
        self._first, self._end = np.zeros((2, len(groups), rows), np.int64)
        # For each row that may publish pages: the keys of the tokens that it was admitted with.
        self._keys: dict[int, list[bytes]] = {}
        # For each row: the positions from which a later request is likely to go on.
        self._forks = np.zeros((rows, 2), np.int64)
        self._cuts = [0] * rows  # For each row: where a chunk must end for a snapshot's sake.
        self._fetched: list[list[int]] = []  # Held for waiting sequences, until the next step.

    def begin_step(self) -> None:
        self.release_fetched()
        self.prefixes.begin_step()
        if self.states:
            self.states.begin_step()

    def match(
        self, keys: list[bytes], tokens: NDArray[np.int32], salt: bytes, most: int
    ) -> Match | None:
        """As `PrefixCache.match`, with the longest snapshot whose KV is cached too."""
        match = self.prefixes.match(keys, len(tokens), most)
        if match is None or not self.states:
            return match
        for snapshot in self.states.matches([salt, *keys[: match.tiles]], tokens, most):
            if self.states.is_pending(snapshot):
                return None
            if snapshot.length <= match.tiles * self._size:
                return self._from_snapshot(match, snapshot)
            if pages := self.prefixes.written_pages(snapshot.prefix.page_key):
                return replace(match, to_copy=pages, snapshot=snapshot)
        return self._from_snapshot(match, None)

    def has_arrived(self, match: Match, *, may_wait: bool) -> bool:
        """Whether the next step can start from it, with `may_wait` after waiting for a transfer."""
        slots = [match.snapshot.slot] if match.snapshot else []
        return not self.host.size or (
            self.host.has_arrived("page", match.pages, may_wait=may_wait)
            and self.host.has_arrived("state", slots, may_wait=may_wait)
        )

    def fetch(self, match: Match, keys: list[bytes]) -> int:
        """Call it only if `has_room`. Loads what only the host has of a match, holds it all until
        the next step, and returns how many pages it loads."""
        named = [
            (group_key(key, group), page)
            for group, run in enumerate(match.shared)
            for key, page in zip(keys[match.tiles - len(run) : match.tiles], run, strict=True)
        ]
        held = [page for page in match.pages if page != ON_HOST]
        if match.snapshot and self.states:
            self.states.fetch(match.snapshot)
            named += [(group_key(match.snapshot.prefix.page_key, 0), p) for p in match.to_copy]
        self.pool.share(held)
        missing = [key for key, page in named if page == ON_HOST]
        for key in missing:
            held.append(page := self.pool.take())
            self.pool.publish(key, page)
            self.host.load(key, "page", page)
        self._fetched.append(held)
        return len(missing)

    def release_fetched(self) -> None:
        self.release(self._fetched)
        self._fetched.clear()

    def block_tables(self, rows: NDArray[np.int64]) -> NDArray[np.int32]:
        """[groups, rows, tiles]"""
        return self._tables[:, rows, : self._end[0, rows].max()]

    def capacity(self, rows: Any) -> Any:
        """The tokens that these rows have a page for in every group."""
        return self._end[:, rows].min(0) * self._size

    def has_room(self, match: Match, length: int, spare_tiles: int) -> bool:
        """Whether a sequence of this length fits, and leaves so many tiles for the others."""
        if self.states and not self.states.available:
            return False
        least = self._groups.least_pages(length, self._size)
        left = -(-length // self._size) - match.tiles
        own = sum(
            min(left, max(n - len(run), 1)) for n, run in zip(least, match.shared, strict=True)
        )
        revived = sum(not self.pool.is_held(page) for run in match.shared for page in run)
        return own + revived + spare_tiles * len(self._groups) <= self.pool.available

    def admit(
        self, row: int, match: Match, keys: list[bytes], length: int, prompt_length: int, most: int
    ) -> Admission:
        """Call it only if `has_room` and `has_arrived`. A token that is computed again in a shared
        page writes the bits that the page already holds."""
        tiles = -(-length // self._size)
        if self.host.size:
            self.host.before_reading("page", match.pages)
            self.host.before_reading("state", [match.snapshot.slot] if match.snapshot else [])
        for pages in match.shared:
            self.pool.share(pages)
        for group, shared in enumerate(match.shared):
            end = tiles if self._groups.windows[group] is None else min(match.tiles + 1, tiles)
            pages = shared + [self.pool.take() for _ in range(match.tiles, end)]
            self._first[group, row], self._end[group, row] = end - len(pages), end
            self._tables[group, row, end - len(pages) : end] = pages
        if keys:
            self._keys[row] = keys
        self._forks[row] = match.known * self._size, prompt_length
        targets = self._tables[:, row, match.tiles].tolist() if match.to_copy else []
        copies = [(a, b) for a, b in zip(match.to_copy, targets, strict=True) if a != b]
        if self.states:
            self.states.admit(row, match.snapshot)
            cached = match.snapshot.length if match.snapshot else 0
            fork = min(match.tiles, most // self._size) * self._size
            self._cuts[row] = fork + 1 if fork - cached >= self._size else 0
            return Admission(cached, copies)
        if targets and not {source for source, _ in copies} & set(targets):  # Or one was evicted.
            return Admission(most, copies)
        return Admission(min(match.tiles * self._size, most), [])

    def chunk_end(self, row: int, start: int, wanted: int) -> int:
        return min(wanted, self._cuts[row]) if start < self._cuts[row] else wanted

    def grow(self, row: int, tokens: int) -> int:
        """Takes pages for up to so many tokens, as far as there are any. Returns the capacity."""
        ends = self._end[:, row]
        for tile in range(ends.min(), -(-tokens // self._size)):
            if len(groups := np.flatnonzero(ends == tile)) > self.pool.available:
                break
            self._tables[groups, row, tile] = [self.pool.take() for _ in groups]
            ends[groups] += 1
        return int(self.capacity(row))

    def grow_all(self, rows: NDArray[np.int64], tokens: NDArray[np.int64]) -> Any:
        """Gives one more tile to each row that needs it for so many tokens, or if the pool lacks
        the pages, to none. Returns the capacities."""
        group, at = np.nonzero(self._end[:, rows] * self._size < tokens)
        if len(at) <= self.pool.available:
            growing = group, rows[at]
            self._tables[(*growing, self._end[growing])] = [self.pool.take() for _ in at]
            self._end[growing] += 1
        return self.capacity(rows)

    def slide_windows(self, rows: NDArray[np.int64], positions: NDArray[np.int64]) -> None:
        """Frees the pages that no token from these positions on attends to. It lags by a page, so
        that a next turn can start from the row's last full page."""
        if not any(self._groups.windows):
            return
        firsts = self._first_tiles(positions - self._size)
        for group, at in np.argwhere(firsts > self._first[:, rows]).tolist():
            row, first = rows[at], firsts[group, at]
            tiles, forks = np.arange(self._first[group, row], first)[:, None], self._forks[row]
            is_at_fork = (self._first_tiles(forks - self._size)[group] <= tiles) & (
                tiles <= forks // self._size
            )
            pages, is_wanted = self._tables[group, row, tiles[:, 0]], is_at_fork.any(1)
            self.pool.release(pages[is_wanted].tolist())
            self.pool.release(pages[~is_wanted].tolist(), is_spent=True)
            self._first[group, row] = first

    def publish(
        self, row: int, tokens: NDArray[np.int32], salt: bytes, start: int, *, is_last: bool
    ) -> None:
        """Offers the pages that the prefill of these tokens from `start` fills, or with `is_last`
        touches."""
        if keys := self._keys.get(row):
            end = len(tokens)
            self._publish(row, keys[: None if is_last else end // self._size], start // self._size)
            if self.states and end > 1 and (is_last or end == self._cuts[row]):
                self.states.keep_copy(
                    row, self._publish_tail(row, tokens[:-1], keys, salt), end - 1
                )

    def vacate(
        self, row: int, tokens: NDArray[np.int32], salt: bytes, *, has_state: bool
    ) -> Remains:
        """These tokens' full pages stay in the cache, for a continuation or a next turn. So does
        the recurrent state, unless it has moved on from them for good."""
        keys = []
        if may_publish := self._keys.pop(row, None) is not None:
            keys = self.prefixes.keys(tokens[: len(tokens) // self._size * self._size], salt)
            self._publish(row, keys, 0)
        if self.states and may_publish and has_state and len(tokens):
            self.states.keep(row, self._publish_tail(row, tokens, keys, salt), len(tokens))
        elif self.states:
            self.states.free(row)
        if may_publish and self.host.size:
            self._save(row, tokens, keys, salt)
        runs = zip(self._tables[:, row], self._first[:, row], self._end[:, row], strict=True)
        return Remains([table[first:end].tolist() for table, first, end in runs], keys)

    def release(self, pages: list[list[int]]) -> None:
        for run in pages:
            self.pool.release(run)

    def forget(self) -> None:
        """Empties the prefix cache. Running rows keep their pages, but publish none from now on."""
        self._keys.clear()
        self.release_fetched()
        self.host.forget()
        self.pool.forget()
        if self.states:
            self.states.forget()

    def _from_snapshot(self, match: Match, snapshot: Snapshot | None) -> Match:
        """The tokens past it are computed anyway, so their pages are not worth loading."""
        (run,), needed = match.shared, -(-snapshot.length // self._size) if snapshot else 0
        run = run[:needed] + list(takewhile(lambda page: page != ON_HOST, run[needed:]))
        return Match(len(run), [run], [], match.known, snapshot)

    def _save(self, row: int, tokens: NDArray[np.int32], keys: list[bytes], salt: bytes) -> None:
        """The row's full pages, and its last two snapshots: usually its end and its prompt's."""
        items: list[tuple[Key, int]] = []
        for group, first in enumerate(self._first[:, row].tolist()):
            pages = self._tables[group, row, first : len(keys)].tolist()
            items += zip((group_key(key, group) for key in keys[first:]), pages, strict=True)
        if states := self.states:
            snapshots = filter(
                states.is_written, states.matches([salt, *keys], tokens, len(tokens))
            )
            for slot, length, prefix in islice(snapshots, 2):
                items.append((prefix, slot))
                if prefix.tail:
                    page = int(self._tables[0, row, length // self._size])
                    items.append((group_key(prefix.page_key, 0), page))
        self.host.save(items)

    def _publish(self, row: int, keys: list[bytes], start: int) -> None:
        for group, first in enumerate(np.maximum(self._first[:, row], start).tolist()):
            pages = self._tables[group, row, first : len(keys)].tolist()
            self.prefixes.publish(group, keys[first:], pages)

    def _publish_tail(
        self, row: int, tokens: NDArray[np.int32], keys: list[bytes], salt: bytes
    ) -> Prefix:
        """Offers the page with those of these tokens that fill none, for a snapshot of them all."""
        tiles = len(tokens) // self._size
        prefix = Prefix(keys[tiles - 1] if tiles else salt, tokens[tiles * self._size :].tobytes())
        if prefix.tail:
            self.prefixes.publish(0, [prefix.page_key], [int(self._tables[0, row, tiles])])
        return prefix

    def _first_tiles(self, positions: Any) -> NDArray[np.int64]:
        """[groups, positions]: the first tile that the token at each position attends to."""
        tiles: NDArray[np.int64] = np.maximum(positions - self._windows + 1, 0) // self._size
        return tiles
