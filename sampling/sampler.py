"""Turns a step's logits into tokens and logprobs, each row under its own settings."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.backend import Backend
from rollout.kernels.cuda.copies import upload
from rollout.kernels.history import history_hash, history_terms
from rollout.sampling.inputs import LogitsRows, Sample
from rollout.sampling.logits_processors import LogitsProcessors
from rollout.sampling.logprobs import Report, logit_scale, report
from rollout.sampling.mask import pack
from rollout.sampling.noise import stream_key
from rollout.sampling.params import SamplingParams

_SETTINGS = np.dtype(
    [
        ("draw_scale", np.float32),  # 0 is greedy.
        ("scale", np.float32),
        ("report_scale", np.float32),
        ("top_p", np.float32),
        ("log_min_p", np.float32),
        ("top_k", np.int32),
        ("has_filter", np.int32),
        ("top_logprobs", np.int32),
        ("chosen_count", np.int32),
        ("reports_filtered", np.int32),
        ("returns_mask", np.int32),
    ]
)


class Sampler:
    """Holds the settings and the noise state of every running row.

    `state` is int64 [rows, (stream, history, last token)] on the device. It advances there, so the
    next step can start before the host has seen this step's tokens.
    """

    def __init__(self, backend: Backend, state: Tensor, vocab_size: int) -> None:
        self._backend = backend
        self._state = state
        self._vocab_size = vocab_size
        self._settings = np.zeros(len(state), _SETTINGS)
        self._chosen = [np.empty(0, np.int32)] * len(state)
        # The part of each history that the host holds.
        self._unsent = np.zeros(len(state), np.int64)
        self._processors = LogitsProcessors(len(state))

    def admit(self, arrivals: Sequence[tuple[int, Sample, NDArray[np.int32]]]) -> None:
        """Starts each (row, sample, tokens so far)."""
        for row, sample, _ in arrivals:
            self._settings[row], self._unsent[row] = self._row_settings(sample.params), 0
            self._processors.admit(row, sample)
            self._chosen[row] = np.array(sample.params.logprob_token_ids, np.int32)
        states = [
            (row, stream_key(sample.seed, sample.sample_index), history_hash(past), past[-1])
            for row, sample, past in arrivals
        ]
        sent = upload(np.array(states, np.int64), self._state.device)
        self._state.index_copy_(0, sent[:, 0], sent[:, 1:])

    def needs_token_ids(self, rows: NDArray[np.int64]) -> bool:
        """Whether these rows' penalties, grammars or budgets read their tokens on the host."""
        return bool(self._processors.reads_token_ids[rows].any())

    def last_tokens(self, rows: Tensor) -> Tensor:
        return self._state[:, 2].index_select(0, rows)

    def accept(
        self, rows: NDArray[np.int64], positions: NDArray[np.int64], tokens: NDArray[np.int32]
    ) -> None:
        """Takes the tokens that were drawn after accepted drafts, which the device passed over."""
        np.add.at(self._unsent, rows, history_terms(positions, tokens))

    def sample(self, logits: Tensor, batch: LogitsRows) -> Report:
        """Draws one token for each row of the logits. May change `logits`."""
        backend, settings = self._backend, self._settings[batch.rows]
        on_device = self._upload(settings, row=batch.rows, position=batch.positions)
        reports_filtered = settings["reports_filtered"] > 0

        allowed = self._processors.apply(logits, batch)
        if allowed is not logits and reports_filtered.any():
            torch.where(on_device["reports_filtered"][:, None] > 0, allowed, logits, out=logits)
        cutoff = report_cutoff = None
        if settings["has_filter"].any():
            filters = (on_device[name] for name in ("scale", "top_k", "top_p", "log_min_p"))
            cutoff = backend.cutoffs(allowed, *filters)
            if reports_filtered.any():
                report_cutoff = cutoff.masked_fill(on_device["reports_filtered"] == 0, -torch.inf)

        tokens = backend.draw(
            allowed, on_device["draw_scale"], cutoff, self._keys(batch, on_device)
        )
        advancing = on_device["row"], on_device["position"], tokens
        if batch.depths.any():
            firsts = upload(np.flatnonzero(batch.depths == 0), logits.device)
            advancing = advancing[0][firsts], advancing[1][firsts], tokens[firsts]
        backend.advance(self._state, *advancing)

        chosen, kept = None, None
        if count := settings["chosen_count"].max():
            table = np.zeros((len(settings), count), np.int32)
            for at in np.flatnonzero(settings["chosen_count"]).tolist():
                table[at, : settings["chosen_count"][at]] = self._chosen[batch.rows[at]]
            chosen = upload(table, logits.device)
        if settings["returns_mask"].any():
            kept = _kept(allowed, cutoff, on_device["draw_scale"] == 0, tokens)
        top, scale = int(settings["top_logprobs"].max()), on_device["report_scale"]
        result = report(
            backend, logits, scale, tokens, top=top, chosen=chosen, cutoff=report_cutoff
        )
        if (certain := reports_filtered & (settings["draw_scale"] == 0)).any():
            # A greedy row really samples from a distribution with all its mass on one token.
            ids = result.ids if chosen is None else torch.cat((result.ids, chosen), 1)
            replace = upload(certain, logits.device)[:, None] & ~result.logprobs.isnan()
            result.logprobs.masked_fill_(replace, -torch.inf)
            result.logprobs.masked_fill_(replace & (ids == tokens[:, None]), 0)
        return result._replace(kept=kept)

    def _keys(self, batch: LogitsRows, on_device: dict[str, Tensor]) -> Tensor:
        """A draw after drafted tokens gets the noise that it would have had if they were drawn."""
        keys = self._state.index_select(0, on_device["row"])[:, :2]
        unsent = self._unsent[batch.rows]
        if batch.depths.any():
            before = batch.positions - 1
            sums = history_terms(before, batch.token_ids[batch.rows, before]).cumsum()
            unsent += sums - sums[np.arange(len(sums)) - batch.depths]
        if unsent.any():
            keys[:, 1].add_(upload(unsent, keys.device))
        return keys

    def _row_settings(self, params: SamplingParams) -> tuple[float, ...]:
        scale = logit_scale(params.temperature)
        top_k = params.top_k if params.top_k and params.top_k < self._vocab_size else 0
        filters = (params.top_p, math.log(params.min_p) if params.min_p else -math.inf, top_k)
        return (
            scale if params.temperature else 0.0,
            scale,
            1.0 if params.logprob_mode == "raw" else scale,
            *filters,
            filters != (1, -math.inf, 0),
            params.top_logprobs,
            len(params.logprob_token_ids),
            params.logprob_mode == "filtered",
            params.return_mask,
        )

    def _upload(self, settings: NDArray[np.void], **extra: NDArray[np.int64]) -> dict[str, Tensor]:
        """Sends every column in one copy."""
        words = settings.view(np.int32).reshape(len(settings), -1).T
        sent = upload(np.vstack((words, *extra.values()), dtype=np.int32), self._state.device)
        columns = dict(zip((*(_SETTINGS.names or ()), *extra), sent.unbind(), strict=True))
        for name in _SETTINGS.names or ():
            if _SETTINGS[name] == np.float32:
                columns[name] = columns[name].view(torch.float32)
        return columns


def _kept(allowed: Tensor, cutoff: Tensor | None, is_greedy: Tensor, tokens: Tensor) -> Tensor:
    """The bits of the ids that each row could have drawn. A greedy one had only one."""
    least = torch.finfo(torch.float32).min
    floor = allowed.new_full(tokens.shape, least) if cutoff is None else cutoff.clamp_min(least)
    kept = allowed >= floor.masked_fill_(is_greedy, torch.inf)[:, None]
    return pack(kept.scatter_(1, tokens.clamp_min(0).long()[:, None], True))
