"""The block tables: which pages each running row holds in each cache group."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.engine.cache.pages import PagePool
from rollout.engine.cache.prefix import Match, PrefixCache
from rollout.engine.cache.spec import CacheGroups


class Admission(NamedTuple):
    cached_tokens: int  # How many leading tokens need no computing.
    copies: list[tuple[int, int]]  # Pages to copy before the step: (from, to).


class CacheManager:
    """In each group a row holds the pages of one run of tiles. The rest of its table is stale, and
    no kernel reads it.

    A group without a window gets the pages for a whole prompt at admission. One with a window gets
    them step by step, and frees those that the window has left.
    """

    def __init__(
        self, groups: CacheGroups, rows: int, max_length: int, pages: int, page_size: int
    ) -> None:
        self.pool = PagePool(pages)
        self.prefixes = PrefixCache(
            self.pool, page_size, lambda position: self._first_tiles(position)[:, 0].tolist()
        )
        self._groups, self._size = groups, page_size
        self._windows = np.array([[window or max_length] for window in groups.windows])
        self._tables = np.zeros((len(groups), rows, -(-max_length // page_size)), np.int32)
        self._first, self._end = np.zeros((2, len(groups), rows), np.int64)
        # For each row that may publish pages: the keys of the tokens that it was admitted with.
        self._keys: dict[int, list[bytes]] = {}
        # For each row: the positions from which a later request is likely to go on.
        self._forks = np.zeros((rows, 2), np.int64)

    def block_tables(self, rows: NDArray[np.int64]) -> NDArray[np.int32]:
        """[groups, rows, tiles]"""
        return self._tables[:, rows, : self._end[0, rows].max()]

    def capacity(self, rows: Any) -> Any:
        """The tokens that these rows have a page for in every group."""
        return self._end[:, rows].min(0) * self._size

    def has_room(self, match: Match, length: int, spare_tiles: int) -> bool:
        """Whether a sequence of this length fits, and leaves so many tiles for the others."""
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
        """Call it only if `has_room`. A token that is computed again in a shared page writes the
        bits that the page already holds."""
        tiles = -(-length // self._size)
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
        if match.to_copy:
            targets = self._tables[:, row, match.tiles].tolist()
            copies = [(a, b) for a, b in zip(match.to_copy, targets, strict=True) if a != b]
            if not {source for source, _ in copies} & set(targets):  # Or one was just evicted.
                return Admission(most, copies)
        return Admission(min(match.tiles * self._size, most), [])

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

    def publish(self, row: int, start: int, end: int, *, is_last: bool) -> None:
        """Offers the pages that the prefill of these tokens fills, or with `is_last` touches."""
        if keys := self._keys.get(row):
            self._publish(row, keys[: None if is_last else end // self._size], start // self._size)

    def free(self, row: int, tokens: NDArray[np.int32], salt: bytes) -> None:
        """The full pages of these tokens stay in the cache, for a continuation or a next turn."""
        if self._keys.pop(row, None) is not None:
            whole = tokens[: len(tokens) // self._size * self._size]
            self._publish(row, self.prefixes.keys(whole, salt), 0)
        for table, first, end in zip(self._tables, self._first, self._end, strict=True):
            self.pool.release(table[row, first[row] : end[row]].tolist())

    def forget(self) -> None:
        """Empties the prefix cache. Running rows keep their pages, but publish none from now on."""
        self._keys.clear()
        self.pool.forget()

    def _publish(self, row: int, keys: list[bytes], start: int) -> None:
        for group, first in enumerate(np.maximum(self._first[:, row], start).tolist()):
            pages = self._tables[group, row, first : len(keys)].tolist()
            self.prefixes.publish(group, keys[first:], pages)

    def _first_tiles(self, positions: Any) -> NDArray[np.int64]:
        """[groups, positions]: the first tile that the token at each position attends to."""
        tiles: NDArray[np.int64] = np.maximum(positions - self._windows + 1, 0) // self._size
        return tiles
