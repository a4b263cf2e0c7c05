"""The prefix cache: finds pages whose KV another sequence has computed.

A page's key is a digest of every token up to its end, and its cache group. A prompt's last, partly
filled page has a key too, so that its siblings can copy it rather than compute it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from rollout.engine.cache.host import ON_HOST, HostTier
from rollout.engine.cache.pages import PagePool
from rollout.engine.cache.states import Snapshot


@dataclass(frozen=True)
class Match:
    """Any page of it, and its snapshot's slot, may be `ON_HOST`."""

    tiles: int  # How many leading tiles need no page of their own.
    shared: list[list[int]]  # By group: the pages of the last of those that its window reaches.
    to_copy: list[int]  # By group, or none: a partly filled page that follows the shared ones.
    known: int  # The tiles that the first group has. They are more if a window has been evicted.
    snapshot: Snapshot | None = None  # Of the recurrent layers.

    @property
    def pages(self) -> list[int]:
        return [page for run in (*self.shared, self.to_copy) for page in run]


def group_key(key: bytes, group: int) -> bytes:
    return key + bytes([group])


class PrefixCache:
    def __init__(
        self,
        pool: PagePool,
        host: HostTier,
        page_size: int,
        first_tiles: Callable[[int], list[int]],
    ) -> None:
        """`first_tiles` gives, by group, the first tile that the token at a position attends to."""
        self._pool, self._page_size, self._first_tiles = pool, page_size, first_tiles
        self._host = host
        self._unwritten: set[bytes] = set()

    def keys(self, tokens: NDArray[np.int32], salt: bytes) -> list[bytes]:
        """One for each tile, the last of which may be partly filled."""
        digest, keys = blake2b(digest_size=16, salt=salt), []
        for start in range(0, len(tokens), self._page_size):
            digest.update(tokens[start : start + self._page_size].tobytes())
            keys.append(digest.digest())
        return keys

    def begin_step(self) -> None:
        self._unwritten.clear()

    def publish(self, group: int, keys: list[bytes], pages: list[int]) -> None:
        """Offers pages whose KV is written, or will be by the step that is being planned."""
        for key, page in zip(keys, pages, strict=True):
            if self._pool.publish(group_key(key, group), page):
                self._unwritten.add(key)

    def match(self, keys: list[bytes], length: int, most: int) -> Match | None:
        """The longest prefix of the `length` tokens behind `keys` from which all groups can go on.
        The token at position `most` must be computed, if only for its logits.

        A step writes a layer's KV before any token attends to it, so a full page can be shared in
        the very step that fills it. A copy is made before the step. None means: ask next step.
        """
        size, known = self._page_size, None
        tiles = min(length // size, -(-most // size), len(keys))
        while True:
            firsts = self._first_tiles(min(tiles * size, most))
            shared = [self._run(group, keys[first:tiles]) for group, first in enumerate(firsts)]
            ends = [first + len(pages) for first, pages in zip(firsts, shared, strict=True)]
            known = ends[0] if known is None else known
            if min(ends) == tiles:
                break
            tiles = min(ends)  # No longer prefix can do without the page that is missing there.
        if tiles * size < most and tiles == len(keys) - 1:
            last = [page for group in range(len(shared)) for page in self._run(group, keys[-1:])]
            if len(last) == len(shared):
                return None if keys[-1] in self._unwritten else Match(tiles, shared, last, known)
        return Match(tiles, shared, [], known)

    def written_pages(self, key: bytes) -> list[int]:
        """The first group's page under this key, if it can be copied before this step."""
        return [] if key in self._unwritten else self._run(0, [key])

    def _run(self, group: int, keys: list[bytes]) -> list[int]:
        """The pages of these keys, up to the first that has none."""
        pages = []
        for key in (group_key(each, group) for each in keys):
            if not (page := self._pool.find(key)) and key not in self._host:
                break
            pages.append(page or ON_HOST)
        return pages
