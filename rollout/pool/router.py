"""Chooses a replica for a group of samples, by the prefixes it has seen and its load."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable
from itertools import takewhile
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

R = TypeVar("R", bound=Hashable)

# To keep a prefix, a replica may be ahead of the least loaded by this share, or so many samples.
_LEAD_SHARE, _LEAD_SAMPLES = 0.25, 8


class Router(Generic[R]):
    """It only guesses at the replicas' caches. A wrong guess costs time, never a bit."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self.load: dict[R, int] = {}  # Tokens outstanding.
        self._pages: dict[R, OrderedDict[int, None]] = {}  # The least recently used come first.
        self._capacity: dict[R, int] = {}

    def add(self, replica: R, cache_tokens: int) -> None:
        self.load[replica], self._pages[replica] = 0, OrderedDict()
        self._capacity[replica] = cache_tokens // self._page_size

    def remove(self, replica: R) -> None:
        del self.load[replica], self._pages[replica], self._capacity[replica]

    def keys(self, tokens: NDArray[np.int32], salt: bytes) -> list[int]:
        """One for each page, which stands for every token up to the page's end."""
        key, keys = hash(salt), []
        for start in range(0, len(tokens), self._page_size):
            keys.append(key := hash((key, tokens[start : start + self._page_size].tobytes())))
        return keys

    def choose(self, among: Iterable[R], keys: list[int], sample_tokens: int) -> R:
        """The least loaded, unless another has half of the prompt or more and is not far ahead."""
        by_load = sorted(among, key=self.load.__getitem__)
        least = self.load[by_load[0]]
        most = least + max(_LEAD_SHARE * least, _LEAD_SAMPLES * sample_tokens, 1)

        def held(replica: R) -> int:
            pages = sum(1 for _ in takewhile(self._pages[replica].__contains__, keys))
            return pages if 2 * pages >= len(keys) else 0

        return max((each for each in by_load if self.load[each] < most), key=held)

    def remember(self, replica: R, keys: list[int]) -> None:
        pages = self._pages[replica]
        for key in reversed(keys):  # A prefix outlives what follows it.
            pages[key] = None
            pages.move_to_end(key)
        while len(pages) > self._capacity[replica]:
            pages.popitem(last=False)

    def forget(self) -> None:
        for pages in self._pages.values():
            pages.clear()
