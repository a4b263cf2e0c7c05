"""What changes a row's logits before the temperature: biases, penalties, bans and forced tokens."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.cuda.copies import upload
from rollout.sampling.draw import Draw, LogitsRows
from rollout.sampling.grammar_state import GrammarState, guidance
from rollout.sampling.mask import unpack
from rollout.sampling.params import has_penalty
from rollout.sampling.penalties import penalise

_SETTINGS = np.dtype(
    [
        ("is_biased", bool),
        ("is_penalised", bool),
        ("is_guided", bool),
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
        self._guides: list[GrammarState | None] = [None] * rows
        self._reads_text = np.zeros(rows, bool)
        self._steered_until = np.zeros(rows, np.int64)

    def admit(self, row: int, draw: Draw, past: NDArray[np.int32]) -> None:
        params, bias = draw.params, dict(draw.logit_bias)
        is_penalised, is_guided = has_penalty(params), bool(draw.grammar or draw.thinking)
        first_stop = min(draw.prompt_length + params.min_tokens, 2**31) if draw.stop_ids else 0
        self._settings[row] = (
            bool(bias), is_penalised, is_guided, first_stop, draw.prompt_length,
            (params.repetition_penalty, params.presence_penalty, params.frequency_penalty),
        )  # fmt: skip
        self._stop_ids[row] = np.fromiter(draw.stop_ids, np.int64) if params.min_tokens else None
        self._biases[row] = bias and (np.array([*bias]), np.array([*bias.values()], np.float32))
        self._guides[row] = GrammarState(draw, past[: draw.prompt_length]) if is_guided else None
        self._reads_text[row] = is_penalised or is_guided
        self._steered_until[row] = 2**31 if bias or is_penalised or is_guided else first_stop

    def reads_text(self, rows: NDArray[np.int64]) -> bool:
        """Whether `steered` needs every earlier token of these rows in `LogitsRows.text`."""
        return bool(self._reads_text[rows].any())

    def steered(self, logits: Tensor, lines: LogitsRows) -> Tensor:
        """A changed copy, or `logits` itself if no line is steered."""
        if not (lines.positions < self._steered_until[lines.rows]).any():
            return logits
        logits, settings = logits.clone(), self._settings[lines.rows]
        if len(which := np.flatnonzero(settings["is_biased"])):
            self._add_biases(logits, lines, which)
        if len(which := np.flatnonzero(settings["is_penalised"])):
            ends, some = lines.positions[which], settings[which]
            past = lines.text[lines.rows[which], : ends.max()]
            arrays = which, past, np.column_stack((some["prompt_length"], ends)), some["penalties"]
            penalise(logits, *(upload(each, logits.device) for each in arrays))
        if len(early := np.flatnonzero(lines.positions < settings["first_stop"])):
            banned = [self._stop_ids[row] for row in lines.rows[early].tolist()]
            logits.view(-1).index_fill_(0, _cells(logits, early, banned), -torch.inf)
        if len(which := np.flatnonzero(settings["is_guided"])):
            self._guide(logits, lines, which)
        return logits

    def _add_biases(self, logits: Tensor, lines: LogitsRows, which: NDArray[np.int64]) -> None:
        ids, biases = zip(*(self._biases[row] for row in lines.rows[which].tolist()), strict=True)
        sent = _cells(logits, which, ids)
        biased = logits.take(sent) + upload(np.concatenate(biases), logits.device)
        logits.view(-1).scatter_(0, sent, biased)

    def _guide(self, logits: Tensor, lines: LogitsRows, which: NDArray[np.int64]) -> None:
        vocab_size, device = logits.shape[1], logits.device
        told = guidance(self._guides, lines, which, vocab_size)
        if told.limited:
            limited = upload(np.array(told.limited), device)
            allowed = unpack(upload(told.bits, device), vocab_size)
            logits.index_copy_(0, limited, logits[limited].masked_fill_(~allowed, -torch.inf))
        if told.forced:
            which, tokens = np.array(told.forced).T
            logits.index_fill_(0, upload(which, device), -torch.inf)
            logits.view(-1).index_fill_(0, _cells(logits, which, tokens[:, None]), 0)


def _cells(logits: Tensor, lines: NDArray[np.int64], ids: Any) -> Tensor:
    """The flat indexes of some ids in each of these lines."""
    starts = np.repeat(lines * logits.shape[1], [len(each) for each in ids])
    return upload(starts + np.concatenate(ids), logits.device)
