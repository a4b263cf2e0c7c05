"""Recent token ids in bounded memory, each indexed by the n-grams that came before it."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.engine.drafting.drafter import Tokens

ORDERS = np.array([1, 2, 3, 5, 8, 16, 32])
"""The lengths of the n-grams under which each token is indexed."""

_SERIAL_BITS = 40
_SERIAL = (1 << _SERIAL_BITS) - 1


class Found(NamedTuple):
    """The index's entries for some contexts. Each is [contexts, orders]."""

    cells: NDArray[np.int64]  # Where in the index.
    checks: NDArray[np.int64]  # What tells this context from others that share the cell.
    slots: NDArray[np.int64]  # Of the token that followed, or `Corpus.nowhere`.


class Corpus:
    """A ring of tokens, in which each points to the next of its own sequence, and a hash index.

    New tokens overwrite the oldest, and a new index entry whatever shared its cell. Memory is
    41 bytes for each token of capacity.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = self.nowhere = capacity
        self.tokens = np.zeros(capacity + 1, np.int32)
        self.kinds = np.zeros(capacity + 1, np.uint8)  # The caller's; 0 at `nowhere`.
        self._following = np.full(capacity + 1, capacity, np.int32)
        self._index = np.zeros(4 * capacity, np.int64)  # A check, and then a serial number.
        self._head = capacity + 1  # The next serial number. 0 is thus too old from the start.
        self._factors = np.random.default_rng(0).integers(2**63, size=ORDERS[-1] + 1) | 1

    def find(self, last: Tokens, scopes: NDArray[np.int64]) -> Found:
        """Looks up the contexts that end with these tokens, each within its own scope."""
        places = np.maximum(last.positions[:, None] - np.arange(ORDERS[-1]), 0)
        terms = (last.token_ids[last.rows[:, None], places] + 1) * self._factors[:-1]
        keys = terms.cumsum(1)[:, ORDERS - 1] + scopes[:, None]
        keys = (keys ^ keys >> 29) * self._factors[-1]
        cells, checks = (keys >> 16 & _SERIAL) % len(self._index), keys & ~_SERIAL
        serials = self._index[cells] - checks
        is_there = (serials >= self._head - self.capacity) & (serials < self._head)
        return Found(cells, checks, np.where(is_there, serials % self.capacity, self.nowhere))

    def append(
        self,
        tokens: NDArray[np.int32],
        kinds: NDArray[Any],
        previous: NDArray[np.int64],
        found: Found,
    ) -> NDArray[np.int64]:
        """Indexes tokens under the contexts `found`, and returns their serial numbers.

        `previous` is the serial number of the token before each, or -1 for the one just given.
        """
        serials = self._head + np.arange(len(tokens))
        # An entry that predicted this token stays, as it has the longer continuation.
        is_replaced = (found.slots == self.nowhere) | (self.tokens[found.slots] != tokens[:, None])
        self._index[found.cells[is_replaced]] = (found.checks + serials[:, None])[is_replaced]
        self._head += len(tokens)
        slots, previous = serials % self.capacity, np.where(previous < 0, serials - 1, previous)
        self.tokens[slots], self.kinds[slots], self._following[slots] = tokens, kinds, self.nowhere
        is_kept = previous >= self._head - self.capacity
        self._following[previous[is_kept] % self.capacity] = slots[is_kept]
        return serials

    def runs(self, slots: NDArray[np.int64], length: int) -> NDArray[np.int64]:
        """[slots, length]: each slot and those that follow it in its sequence."""
        runs = np.empty((length, len(slots)), np.int64)
        runs[0] = slots
        for nth in range(1, length):
            runs[nth] = self._following[runs[nth - 1]]
        return runs.T
