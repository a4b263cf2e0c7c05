"""Which ids and strings end a rollout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


def end_ids(*sources: object) -> tuple[int, ...]:
    """Every `eos_token_id` of these configs and tokenizers, each a number, a list or None."""
    found: set[int] = set()
    for source in sources:
        ids = getattr(source, "eos_token_id", None)
        if ids is not None:
            found.update(np.ravel(ids).tolist())
    return tuple(sorted(found))


@dataclass(frozen=True)
class StopStrings:
    strings: Sequence[str]
    decode: Callable[[list[int]], str]

    def __call__(self, output: NDArray[np.int32]) -> str | None:
        """The stop string that the output's last token completes; of several, the first to end."""
        # A token has at least one byte. The spare tokens absorb what a decoder does at its start.
        reach = max(len(string.encode()) for string in self.strings) + 4
        tail = output[-reach:].tolist()
        text = self.decode(tail)
        present = [string for string in self.strings if string in text]
        if not present:
            return None
        before = self.decode(tail[:-1])
        ends = {
            string: start + len(string)
            for string in present
            if (start := text.find(string, before.rfind(string) + 1)) >= 0
        }
        return min(ends, key=ends.__getitem__, default=None)
