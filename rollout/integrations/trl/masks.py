"""Carries the sampler's masks through TRL, which holds them as ids: [samples, tokens, most ids].

TRL pads every position to the widest one, with -1. That suits a small top-k, but one position that
keeps most of the vocabulary would take gigabytes. So other masks stay here in their compact form,
and each of their positions travels as one number below -1, which names the mask.
"""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from rollout.sampling.mask import Mask, joined, mask_of

_MOST_IDS = 128


class MaskCarrier:
    def __init__(self, top_k: int, vocab_size: int) -> None:
        self._as_ids, self._vocab_size = 0 < top_k <= _MOST_IDS, vocab_size
        self._held: dict[int, Mask] = {}
        self._in_batch: dict[bool, list[int]] = {}
        self._is_training, self._last_number = True, -1

    def start_batch(self, *, is_training: bool) -> None:
        """Forgets the last batch of this kind. An evaluation may come in the middle of another."""
        for number in self._in_batch.get(is_training, ()):
            del self._held[number]
        self._is_training, self._in_batch[is_training] = is_training, []

    def for_trl(self, mask: Mask) -> list[list[int]]:
        if self._as_ids:
            return [ids.tolist() for ids in mask]
        number = self._last_number = self._last_number - 1
        self._held[number] = mask
        self._in_batch[self._is_training].append(number)
        return [[number]] * len(mask)

    def from_trl(self, positions: NDArray[np.int64]) -> Mask:
        """One completion's. TRL may have cut a turn short, and put a tool's ids between turns."""
        parts = [mask_of([], self._vocab_size)]
        for number, run in groupby(positions.astype(np.int32), lambda ids: min(ids[0], 0)):
            if number:
                parts.append(self._held[number][: len(list(run))])
            else:
                parts.append(mask_of((ids[ids >= 0] for ids in run), self._vocab_size))
        return joined(parts)
