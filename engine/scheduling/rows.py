"""The running sequences, one per row of a few arrays, so that a step costs array work."""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout.engine.cache.states import LAG
from rollout.engine.scheduling.plan import NO_LORA
from rollout.engine.sequence import Sequence
from rollout.kernels.batch import LISTED_STOP_IDS


class Rows:
    """Lengths count the prompt too. In every row, computed <= length <= limit.

    Row 0 is spare: no sequence gets it, so padding may use it.
    """

    def __init__(self, count: int, max_length: int) -> None:
        self.sequences: dict[int, Sequence] = {}  # In order of admission.
        self._free = list(range(count - 1, 0, -1))
        self._admissions = 0
        self.epoch = np.zeros(count, np.int64)  # Rises with each admission; 0 is a free row.
        self.computed = np.zeros(count, np.int64)  # Tokens whose KV is written or planned.
        self.length = np.zeros(count, np.int64)  # Tokens that exist, perhaps only on the device.
        self.known = np.zeros(count, np.int64)  # Tokens whose id and logprob the host has.
        self.prompt_length = np.zeros(count, np.int64)
        self.limit = np.zeros(count, np.int64)
        self.lora_slot = np.zeros(count, np.int64)
        self.experts_due = np.zeros(count, np.int64)  # As `Plan.expert_counts`, for the next draw.
        self.draws = np.zeros(count, bool)
        self.decoding = np.zeros(count, bool)  # Has drawn a token since its admission.
        self.checks_every_token = np.zeros(count, bool)  # For stop strings, or more stop ids.
        self.stop_ids = np.full((LISTED_STOP_IDS, count), -1, np.int32)
        # These are large, but the system backs only the parts that get written.
        self.token_ids = np.zeros((count, max_length), np.int32)
        self.logprobs = np.zeros((count, max_length), np.float32)
        self.versions = np.zeros((count, max_length), np.int64)

    @property
    def free_count(self) -> int:
        return len(self._free)

    def place(
        self,
        sequence: Sequence,
        tokens: NDArray[np.int32],
    ) -> int:
        row = sequence.row = self._free.pop()
        self.sequences[row] = sequence
        self._admissions += 1
        first, draws = len(sequence.prompt), sequence.completion is None
        self.epoch[row], self.prompt_length[row] = self._admissions, first
        sequence.clock.started = sequence.clock.started or time.monotonic()
        self.length[row], self.known[row] = len(tokens), first + len(sequence.output)
        self.limit[row] = first + sequence.max_tokens if draws else len(tokens)
        self.draws[row], self.decoding[row] = draws, False
        self.lora_slot[row] = sequence.adapter.slot if sequence.adapter else NO_LORA
        self.experts_due[row] = sequence.params.return_experts * (1 if sequence.output else first)
        self.token_ids[row, : len(tokens)] = tokens
        is_listed = len(sequence.stop_ids) <= LISTED_STOP_IDS
        self.checks_every_token[row] = sequence.stop_strings is not None or not is_listed
        self.stop_ids[:, row] = -1
        if is_listed:
            self.stop_ids[: len(sequence.stop_ids), row] = list(sequence.stop_ids)
        return row

    def flush(self, row: int) -> int:
        """Appends the row's new tokens to its sequence's output, and returns their number."""
        sequence = self.sequences[row]
        start, end = len(sequence.prompt) + len(sequence.output), int(self.known[row])
        sequence.output.append(
            token_ids=self.token_ids[row, start:end],
            logprobs=self.logprobs[row, start:end],
            versions=self.versions[row, start:end],
        )
        if sequence.adapter:  # A row is vacated before its adapter is replaced.
            sequence.output.append(adapter_versions=np.full(end - start, sequence.adapter.version))
        return end - start

    def vacate(self, row: int) -> None:
        self.flush(row)
        self.sequences.pop(row).row, self.epoch[row] = None, 0
        self._free.append(row)

    def lags(self, rows: Any) -> Any:
        """How many tokens late their recurrent states are folded."""
        return LAG * self.checks_every_token[rows]

    def can_go_on_from(self, row: int, length: int) -> bool:
        """Whether the steps planned so far leave every later token out of the row's folded state.
        The device takes none after a stop id that it checks."""
        ending = self.sequences[row].ending
        has_stopped = ending is not None and ending.stop in self.stop_ids[:, row].tolist()
        return bool(has_stopped or self.computed[row] - 1 - self.lags(row) <= length)

    def unfinished(self) -> NDArray[np.int64]:
        """The rows with a token left to compute, oldest first. A last token needs no KV."""
        rows = np.flatnonzero((self.epoch > 0) & (self.computed < self.goal()))
        return rows[np.argsort(self.epoch[rows])]

    def goal(self) -> NDArray[np.int64]:
        return np.minimum(self.length, self.limit - 1)
