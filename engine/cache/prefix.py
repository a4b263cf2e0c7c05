"""The prefix cache: finds pages whose KV another sequence has computed.

A page's key is a digest of every token up to its end. A prompt's last, partly filled page has a
key too, so that its siblings can copy it rather than compute it.
"""

from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from rollout.engine.cache.pages import PagePool


@dataclass(frozen=True)
class Match:
    tokens: int  # How many leading tokens need no computing.
    shared: list[int]
    to_copy: int | None = None  # A partly filled page that follows the shared ones.


class PrefixCache:
    def __init__(self, pool: PagePool, page_size: int) -> None:
        self._pool = pool
        self._page_size = page_size
        self._unwritten: set[bytes] = set()

    def keys(self, tokens: NDArray[np.int32], salt: bytes) -> list[bytes]:
        """One key per page, the last of which may be partly filled."""
        digest, keys = blake2b(digest_size=16, salt=salt), []
        for start in range(0, len(tokens), self._page_size):
            digest.update(tokens[start : start + self._page_size].tobytes())
            keys.append(digest.digest())
        return keys

    def begin_step(self) -> None:
        self._unwritten.clear()

    def publish(self, keys: list[bytes], pages: list[int]) -> None:
        """Offers pages whose KV is written, or will be by the step that is being planned."""
        for key, page in zip(keys, pages, strict=True):
            if self._pool.publish(key, page):
                self._unwritten.add(key)

    def match(self, keys: list[bytes], length: int, most: int) -> Match | None:
        """The longest known prefix, of at most `most` of the `length` tokens behind `keys`.

        A step writes a layer's KV before any token attends to it, so a full page can be shared in
        the very step that fills it. A copy is made before the step. None means: ask next step.
        """
        size, shared = self._page_size, []
        for key in keys[: length // size]:
            if (page := self._pool.find(key)) is None:
                break
            shared.append(page)
        if len(shared) * size >= most:
            # Tokens computed again in a shared page write the bits that it already holds.
            return Match(most, shared[: -(-most // size)])
        if len(shared) == len(keys) - 1 and (page := self._pool.find(keys[-1])) is not None:
            return None if keys[-1] in self._unwritten else Match(most, shared, page)
        return Match(len(shared) * size, shared)
