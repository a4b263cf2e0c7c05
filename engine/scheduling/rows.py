"""The running sequences, one per row of a few arrays, so that a step costs array work."""

from typing import Generic

import numpy as np
from numpy.typing import NDArray

from rollout.engine.sequence import Output, Sequence, Task

_LISTED_STOP_IDS = 8


class Rows(Generic[Task]):
    """Lengths count the prompt too. In every row, computed <= length <= limit."""

    def __init__(self, count: int, max_length: int, page_size: int) -> None:
        self.sequences: dict[int, Sequence[Task]] = {}  # In order of admission.
        self._free = list(range(count - 1, -1, -1))
        self._admissions = 0

        self.ticket = np.zeros(count, np.int64)  # Rises with each admission; 0 is a free row.
        self.computed = np.zeros(count, np.int64)  # Tokens whose KV is written or planned.
        self.length = np.zeros(count, np.int64)  # Tokens that exist, perhaps only on the device.
        self.known = np.zeros(count, np.int64)  # Tokens whose id and logprob the host has.
        self.limit = np.zeros(count, np.int64)
        self.page_count = np.zeros(count, np.int64)
        self.draws = np.zeros(count, bool)
        self.decoding = np.zeros(count, bool)  # Has drawn a token since its admission.
        self.checks_every_token = np.zeros(count, bool)  # For stop strings, or more stop ids.
        self.stop_ids = np.full((count, _LISTED_STOP_IDS), -1, np.int32)

        # These are large, but the system backs only the parts that get written.
        self.pages = np.zeros((count, -(-max_length // page_size)), np.int32)
        self.tokens = np.zeros((count, max_length), np.int32)
        self.logprobs = np.zeros((count, max_length), np.float32)
        self.versions = np.zeros((count, max_length), np.int64)

    @property
    def free_count(self) -> int:
        return len(self._free)

    def place(
        self, sequence: Sequence[Task], tokens: NDArray[np.int32], pages: list[int], computed: int
    ) -> int:
        row = sequence.row = self._free.pop()
        self.sequences[row] = sequence
        self._admissions += 1
        first, output = len(sequence.prompt), sequence.output
        known = first + len(output.tokens)

        self.ticket[row], self.computed[row] = self._admissions, computed
        self.length[row], self.known[row] = len(tokens), known
        self.limit[row] = first + sequence.max_tokens if sequence.given is None else len(tokens)
        self.draws[row], self.decoding[row] = sequence.given is None, False
        self.page_count[row] = len(pages)
        self.pages[row, : len(pages)] = pages
        self.tokens[row, : len(tokens)] = tokens
        self.logprobs[row, first:known] = output.logprobs
        self.versions[row, first:known] = output.versions

        is_listed = len(sequence.stop_ids) <= _LISTED_STOP_IDS
        self.checks_every_token[row] = sequence.stop_text is not None or not is_listed
        self.stop_ids[row] = -1
        if is_listed:
            self.stop_ids[row, : len(sequence.stop_ids)] = list(sequence.stop_ids)
        return row

    def vacate(self, row: int) -> Sequence[Task]:
        """Frees the row and hands its output back to its sequence."""
        output = self.output(row)
        sequence = self.sequences.pop(row)
        sequence.output, sequence.row = output, None
        self.ticket[row] = 0
        self._free.append(row)
        return sequence

    def output(self, row: int, skip: int = 0) -> Output:
        made = slice(len(self.sequences[row].prompt) + skip, self.known[row])
        tokens, logprobs = self.tokens[row, made].copy(), self.logprobs[row, made].copy()
        return Output(tokens, logprobs, self.versions[row, made].copy())

    def add_page(self, row: int, page: int) -> None:
        self.pages[row, self.page_count[row]] = page
        self.page_count[row] += 1

    def held_pages(self, row: int) -> list[int]:
        pages: list[int] = self.pages[row, : self.page_count[row]].tolist()
        return pages

    def unfinished(self) -> NDArray[np.int64]:
        """The rows with a token left to compute, oldest first. A last token needs no KV."""
        rows = np.flatnonzero((self.ticket > 0) & (self.computed < self.goal()))
        return rows[np.argsort(self.ticket[rows])]

    def goal(self) -> NDArray[np.int64]:
        return np.minimum(self.length, self.limit - 1)
