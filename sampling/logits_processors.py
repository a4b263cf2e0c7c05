"""What changes a row's logits before the temperature: biases, penalties, bans and forced tokens."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.cuda.copies import upload
from rollout.sampling.grammar_state import GrammarState, constraints
from rollout.sampling.inputs import LogitsRows, Sample
from rollout.sampling.mask import unpack
from rollout.sampling.params import has_penalty
from rollout.sampling.penalties import penalise

_SETTINGS = np.dtype(
    [
        ("is_biased", bool),
        ("is_penalised", bool),
        ("is_constrained", bool),
        ("first_stop", np.int64),  # The first position at which a stop id may be drawn.
        ("prompt_length", np.int64),
        ("penalties", np.float32, 3),
    ],
    align=True,
)


class LogitsProcessors:
    def __init__(self, rows: int) -> None:
        self._settings = np.zeros(rows, _SETTINGS)
        self._stop_ids: list[Any] = [None] * rows
        self._biases: list[Any] = [None] * rows
        self._grammar_states: list[GrammarState | None] = [None] * rows
        self.reads_token_ids = np.zeros(rows, bool)
        self._active_until = np.zeros(rows, np.int64)

    def admit(self, row: int, sample: Sample) -> None:
        params, bias = sample.params, dict(sample.logit_bias)
        is_penalised, is_constrained = has_penalty(params), bool(sample.grammar or sample.thinking)
        first_stop = min(len(sample.prompt) + params.min_tokens, 2**31) if sample.stop_ids else 0
        self._settings[row] = (
            bool(bias), is_penalised, is_constrained, first_stop, len(sample.prompt),
            (params.repetition_penalty, params.presence_penalty, params.frequency_penalty),
        )  # fmt: skip
        self._stop_ids[row] = np.fromiter(sample.stop_ids, np.int64) if params.min_tokens else None
        self._biases[row] = bias and (np.array([*bias]), np.array([*bias.values()], np.float32))
        self._grammar_states[row] = GrammarState(sample) if is_constrained else None
        self.reads_token_ids[row] = is_penalised or is_constrained
        self._active_until[row] = 2**31 if bias or is_penalised or is_constrained else first_stop

    def apply(self, logits: Tensor, batch: LogitsRows) -> Tensor:
        """A changed copy, or `logits` itself if no row has a processor."""
        if not (batch.positions < self._active_until[batch.rows]).any():
            return logits
        logits, settings = logits.clone(), self._settings[batch.rows]
        if len(which := np.flatnonzero(settings["is_biased"])):
            self._add_biases(logits, batch, which)
        if len(which := np.flatnonzero(settings["is_penalised"])):
            ends, some = batch.positions[which], settings[which]
            past = batch.token_ids[batch.rows[which], : ends.max()]
            arrays = which, past, np.column_stack((some["prompt_length"], ends)), some["penalties"]
            penalise(logits, *(upload(each, logits.device) for each in arrays))
        if len(early := np.flatnonzero(batch.positions < settings["first_stop"])):
            banned = [self._stop_ids[row] for row in batch.rows[early].tolist()]
            logits.view(-1).index_fill_(0, _cells(logits, early, banned), -torch.inf)
        if len(which := np.flatnonzero(settings["is_constrained"])):
            self._constrain(logits, batch, which)
        return logits

    def _add_biases(self, logits: Tensor, batch: LogitsRows, which: NDArray[np.int64]) -> None:
        ids, biases = zip(*(self._biases[row] for row in batch.rows[which].tolist()), strict=True)
        sent = _cells(logits, which, ids)
        biased = logits.take(sent) + upload(np.concatenate(biases), logits.device)
        logits.view(-1).scatter_(0, sent, biased)

    def _constrain(self, logits: Tensor, batch: LogitsRows, which: NDArray[np.int64]) -> None:
        vocab_size, device = logits.shape[1], logits.device
        found = constraints(self._grammar_states, batch, which, vocab_size)
        if found.limited:
            limited = upload(np.array(found.limited), device)
            allowed = unpack(upload(found.bits, device), vocab_size)
            logits.index_copy_(0, limited, logits[limited].masked_fill_(~allowed, -torch.inf))
        if found.forced:
            which, tokens = np.array(found.forced).T
            logits.index_fill_(0, upload(which, device), -torch.inf)
            logits.view(-1).index_fill_(0, _cells(logits, which, tokens[:, None]), 0)


def _cells(logits: Tensor, which: NDArray[np.int64], ids: Any) -> Tensor:
    """The flat indexes of some ids in each of these rows."""
    starts = np.repeat(which * logits.shape[1], [len(each) for each in ids])
    return upload(starts + np.concatenate(ids), logits.device)
