"""What changes a row's logits before the temperature: biases, penalties, bans and forced tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.cuda.copies import upload
from rollout.sampling.grammar_state import GrammarState, constraints
from rollout.sampling.inputs import LogitsRows, Sample
from rollout.sampling.mask import unpack
from rollout.sampling.params import has_penalty

_SETTINGS = np.dtype(
    [
        ("counts_row", np.int32),  # Its own number if it has a penalty, or else -1.
        ("penalties", np.float32, 3),
        ("biases", np.int32),
        ("edits", np.int32),  # The biases, and then the stop ids that `min_tokens` bans.
        ("banned_until", np.int32),
        ("active_until", np.int32),
    ]
)
_FOR_EVER = 2**31 - 1


class LogitsProcessors:
    """Biases, penalties and bans run on the device. Grammars and thinking budgets run on the host,
    which must first have the token before."""

    def __init__(self, counts: Tensor) -> None:
        """`counts` is as in `Backend.process_logits`."""
        self._counts, rows = counts, len(counts)
        self._settings = np.zeros(rows, _SETTINGS)
        self._edits = [np.empty((0, 2), np.int32)] * rows
        self._grammar_states: list[GrammarState | None] = [None] * rows
        self.is_constrained = np.zeros(rows, bool)

    def admit(self, arrivals: Sequence[tuple[int, Sample, NDArray[np.int32]]]) -> None:
        for row, sample, _ in arrivals:
            self._set(row, sample)
        if not (penalised := [each for each in arrivals if has_penalty(each[1].params)]):
            return
        rows, device = np.array([row for row, _, _ in penalised]), self._counts.device
        prompts = [sample.prompt for _, sample, _ in penalised]
        outputs = [tokens[len(sample.prompt) :] for _, sample, tokens in penalised]
        self._counts.index_fill_(0, upload(rows, device), 0)
        self._counts.view(-1).index_fill_(0, _cells(self._counts, rows, prompts), 1)
        self._count(_cells(self._counts, rows, outputs))

    def accept(self, rows: NDArray[np.int64], tokens: NDArray[np.int32]) -> None:
        if (is_penalised := self._settings["counts_row"][rows] >= 0).any():
            self._count(_cells(self._counts, rows[is_penalised], [*tokens[is_penalised, None]]))

    def apply_to(self, batch: LogitsRows) -> bool:
        return bool((batch.positions < self._settings["active_until"][batch.rows]).any())

    def lay_out(self, batch: LogitsRows) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Returns the columns of `Processors` as one array, and its edits."""
        settings = self._settings[batch.rows]
        ends = settings["edits"].cumsum()
        starts, drafted = ends - settings["edits"], np.zeros_like(ends)
        if len(at := np.flatnonzero(batch.depths)):
            drafted[at] = batch.token_ids[batch.rows[at], batch.positions[at] - 1]
        columns = (
            settings["counts_row"], batch.depths, drafted, settings["penalties"].view(np.int32).T,
            starts, starts + settings["biases"], ends, settings["banned_until"],
        )  # fmt: skip
        edits = [self._edits[row] for row in batch.rows[settings["edits"] > 0].tolist()]
        return np.vstack(columns, dtype=np.int32), np.concatenate([self._edits[0], *edits])

    def constrain(self, logits: Tensor, batch: LogitsRows) -> None:
        which, vocab_size = np.flatnonzero(self.is_constrained[batch.rows]), logits.shape[1]
        found, device = constraints(self._grammar_states, batch, which, vocab_size), logits.device
        if found.limited:
            limited = upload(np.array(found.limited), device)
            allowed = unpack(upload(found.bits, device), vocab_size)
            logits.index_copy_(0, limited, logits[limited].masked_fill_(~allowed, -torch.inf))
        if found.forced:
            which, tokens = np.array(found.forced).T
            logits.index_fill_(0, upload(which, device), -torch.inf)
            logits.view(-1).index_fill_(0, _cells(logits, which, [*tokens[:, None]]), 0)

    def _set(self, row: int, sample: Sample) -> None:
        params, bias = sample.params, dict(sample.logit_bias)
        banned = sample.stop_ids if params.min_tokens else ()
        edits = self._edits[row] = np.zeros((len(bias) + len(banned), 2), np.int32)
        edits[:, 0] = [*bias, *banned]
        edits[: len(bias), 1] = np.array([*bias.values()], np.float32).view(np.int32)
        is_penalised, is_constrained = has_penalty(params), bool(sample.grammar or sample.thinking)
        banned_until = min(len(sample.prompt) + params.min_tokens, _FOR_EVER) if banned else 0
        self._settings[row] = (
            row if is_penalised else -1,
            (params.repetition_penalty, params.presence_penalty, params.frequency_penalty),
            len(bias), len(edits), banned_until,
            _FOR_EVER if bias or is_penalised or is_constrained else banned_until,
        )  # fmt: skip
        self._grammar_states[row] = GrammarState(sample) if is_constrained else None
        self.is_constrained[row] = is_constrained

    def _count(self, cells: Tensor) -> None:
        """Counts these as output tokens."""
        self._counts.view(-1).index_add_(0, cells, self._counts.new_full(cells.shape, 2))


def _cells(table: Tensor, rows: NDArray[np.int64], ids: Sequence[NDArray[np.int32]]) -> Tensor:
    """The flat indexes of some ids in each of these rows."""
    starts = np.repeat(rows * table.shape[1], [len(each) for each in ids])
    return upload(starts + np.concatenate(ids), table.device)
