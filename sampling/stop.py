"""Which ids and strings end a rollout."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rollout.sampling.detokenizer import Detokenizer


def end_ids(*sources: object) -> tuple[int, ...]:
    """Every `eos_token_id` of these configs and tokenizers, each a number, a list or None."""
    found: set[int] = set()
    for source in sources:
        ids = getattr(source, "eos_token_id", None)
        if ids is not None:
            found.update(np.ravel(ids).tolist())
    return tuple(sorted(found))


class StopStrings:
    """Follows one sample's text."""

    def __init__(self, strings: Sequence[str], detokenizer: Detokenizer, min_tokens: int) -> None:
        self._strings, self._detokenizer, self._min_tokens = strings, detokenizer, min_tokens
        self._longest = max(map(len, strings))
        self._tail, self._read = "", 0

    def __call__(self, output: NDArray[np.int32]) -> str | None:
        """The stop string that the output's last token completes; of several, the first to end.

        Each call's output must be longer than the one before.
        """
        if len(output) <= self._min_tokens:
            return None
        *earlier, last = output[self._read :].tolist()
        before = (self._tail + self._detokenizer.add(earlier))[-self._longest :]
        self._tail, self._read = before + self._detokenizer.add([last]), len(output)
        ends = {
            string: start + len(string)
            for string in self._strings
            if (start := find_stop(self._tail, string, len(before))) >= 0
        }
        return min(ends, key=ends.__getitem__, default=None)


def find_stop(text: str, string: str, old: int) -> int:
    """Where the string starts if it ends after the text's first `old` characters, or else -1."""
    return text.find(string, max(old - len(string) + 1, 0))
