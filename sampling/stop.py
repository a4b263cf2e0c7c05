"""Which ids and strings end a rollout."""

from collections.abc import Sequence

import numpy as np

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

    def pass_over(self, tokens: Sequence[int]) -> bool:
        """Adds them all at once, or if a stop string may end among them, adds none."""
        tail = self._tail[-self._longest :] + self._detokenizer.peek(tokens)
        if any(map(tail.__contains__, self._strings)):
            return False
        self._detokenizer.add(tokens)
        self._tail, self._read = tail, self._read + len(tokens)
        return True

    def add(self, token: int) -> str | None:
        """The stop string that the output's next token completes; of several, the first to end."""
        before, self._read = self._tail[-self._longest :], self._read + 1
        self._tail = tail = before + self._detokenizer.add((token,))
        if self._read <= self._min_tokens or not any(map(tail.__contains__, self._strings)):
            return None
        ends = {
            string: start + len(string)
            for string in self._strings
            if (start := find_stop(tail, string, len(before))) >= 0
        }
        return min(ends, key=ends.__getitem__, default=None)


def find_stop(text: str, string: str, old: int) -> int:
    """Where the string starts if it ends after the text's first `old` characters, or else -1."""
    return text.find(string, max(old - len(string) + 1, 0))
