"""The pages of the KV pool: who holds them, and which idle ones are worth keeping."""

from collections import OrderedDict
from collections.abc import Iterable

from rollout.engine.cache.host import HostTier

SPARE_PAGE = 0
"""Never handed out. Padding rows write here."""

_IDLE_PER_SPENT = 3


class PagePool:
    """Counts references to pages, and finds published pages by key.

    A published page outlives its last holder until the pool needs it, least recently used first.
    One that a sliding window has left is seldom wanted again, so those get a small share.
    """

    def __init__(self, pages: int, host: HostTier) -> None:
        self.size, self._host = pages, host
        self._holders = [0] * (pages + 1)
        self._free = list(range(pages, SPARE_PAGE, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._spent: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._keys_of: dict[int, list[bytes]] = {}

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle) + len(self._spent)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            has_many_spent = _IDLE_PER_SPENT * len(self._spent) > len(self._idle)
            page, _ = (self._spent if has_many_spent else self._idle).popitem(last=False)
            for key in self._keys_of.pop(page):
                del self._page_of[key]
        self._holders[page] = 1
        self._host.before_writing("page", page)
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._spent.pop(page, None)
            self._holders[page] += 1

    def release(self, pages: list[int], *, is_spent: bool = False) -> None:
        """Later pages become evictable first, as they are no use without the earlier ones."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._keys_of:
                    (self._spent if is_spent else self._idle)[page] = None
                else:
                    self._free.append(page)

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def find(self, key: bytes) -> int:
        """The spare page if the key has none."""
        return self._page_of.get(key, SPARE_PAGE)

    def publish(self, key: bytes, page: int) -> bool:
        """Files a held page under a key. Returns False if the key already has a page."""
        if key in self._page_of:
            return False
        self._page_of[key] = page
        self._keys_of.setdefault(page, []).append(key)
        return True

    def forget(self) -> None:
        """Withdraws every published page. Holders keep theirs."""
        self._free += [*self._idle, *self._spent]
        self._idle.clear()
        self._spent.clear()
        self._page_of.clear()
        self._keys_of.clear()
