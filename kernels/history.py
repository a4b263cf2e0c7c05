"""The hash of a token history, which keys the sampling noise.

It is the sum modulo 2**64 of one mixed term per (position, token) pair. A sum can be extended by
one token on the device, and is the same whether a token came in the prompt or was generated.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# The SplitMix64 generator's constants. Its output function is a bijection with full avalanche.
OFFSET = 0x9E3779B97F4A7C15
FIRST_FACTOR = 0xBF58476D1CE4E5B9
SECOND_FACTOR = 0x94D049BB133111EB


def history_terms(
    positions: NDArray[np.integer[Any]], tokens: NDArray[np.integer[Any]]
) -> NDArray[np.int64]:
    word = (positions.astype(np.uint64) << 32 | tokens.astype(np.uint64)) + np.uint64(OFFSET)
    word = (word ^ word >> 30) * np.uint64(FIRST_FACTOR)
    word = (word ^ word >> 27) * np.uint64(SECOND_FACTOR)
    return np.asarray(word ^ word >> 31).view(np.int64)


def history_hash(tokens: NDArray[np.integer[Any]]) -> int:
    return int(history_terms(np.arange(len(tokens)), tokens).sum())
