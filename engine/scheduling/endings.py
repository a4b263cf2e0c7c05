"""Which rows a turn's tokens have ended. The device knows only of ids and lengths."""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rollout.engine.scheduling.rows import Rows
from rollout.engine.sequence import Ending, Sequence

AT_LENGTH = Ending("length")


def find_endings(
    rows: Rows, at: NDArray[np.int64], tokens: NDArray[np.int32], lengths: NDArray[np.int64]
) -> dict[int, Ending]:
    """Takes each token's row, and the row's length with it. A row's tokens come together, in order.

    A row that has ended is cut back to its last token.
    """
    endings: dict[int, Ending] = {}
    may_end = (rows.stop_ids.take(at, 1) == tokens).any(0) | rows.checks_every_token[at]
    may_end |= lengths == rows.limit[at]
    if not may_end.any():
        return endings
    starts = np.flatnonzero(np.diff(at[may_end], prepend=-1)).tolist()
    owners, ids, ends = (each[may_end].tolist() for each in (at, tokens, lengths))
    for start, stop in pairwise([*starts, len(ids)]):
        sequence = rows.sequences[row := owners[start]]
        if stop - start > 1 and _goes_on(sequence, ids[start:stop], ends[stop - 1]):
            continue
        for nth in range(start, stop):
            if ending := _ending(sequence, ids[nth], ends[nth]):
                endings[row], rows.known[row] = ending, ends[nth]
                break
    return endings


def _goes_on(sequence: Sequence, tokens: list[int], length: int) -> bool:
    """A quick check of several tokens at once. If it fails, each must be looked at."""
    is_full = length >= len(sequence.prompt) + sequence.max_tokens
    if is_full or not sequence.stop_ids.isdisjoint(tokens):
        return False
    try:
        return sequence.stop_strings is None or sequence.stop_strings.pass_over(tokens)
    except Exception:  # `_ending` names the token.
        return False


def _ending(sequence: Sequence, token: int, length: int) -> Ending | None:
    if token in sequence.stop_ids:
        return Ending("stop", token)
    try:
        if sequence.stop_strings and (string := sequence.stop_strings.add(token)):
            return Ending("stop", string)
    except Exception as error:  # The tokenizer is the user's code.
        return Ending("error", error=f"token {token} could not be decoded: {error!r}")
    return AT_LENGTH if length == len(sequence.prompt) + sequence.max_tokens else None
