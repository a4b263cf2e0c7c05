"""Turns a step's logits into tokens and logprobs, each row under its own settings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.backend import Backend
from rollout.kernels.history import history_hash
from rollout.kernels.transfer import upload
from rollout.sampling.logprobs import Report, logit_scale, report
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
        ("top_logprobs", np.int32),
        ("first_stop", np.int32),  # The first position at which a stop id may be drawn.
        ("has_filter", np.int32),
        ("reports_filtered", np.int32),
    ]
)


@dataclass(frozen=True)
class Draw:
    """How one sample is drawn."""

    params: SamplingParams
    seed: int
    sample_index: int
    stop_ids: tuple[int, ...]
    prompt_length: int

    @property
    def stream(self) -> int:
        return stream_key(self.seed, self.sample_index)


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
        self._stop_ids: list[tuple[int, ...]] = [()] * len(state)

    def admit(self, arrivals: Sequence[tuple[int, Draw, NDArray[np.int32]]]) -> None:
        """Starts each (row, draw, tokens so far)."""
        for row, draw, _ in arrivals:
            self._settings[row] = self._row_settings(draw)
            self._stop_ids[row] = draw.stop_ids
        states = [(row, draw.stream, history_hash(past), past[-1]) for row, draw, past in arrivals]
        sent = upload(np.array(states, np.int64), self._state.device)
        self._state.index_copy_(0, sent[:, 0], sent[:, 1:])

    def last_tokens(self, rows: Tensor) -> Tensor:
        return self._state[:, 2].index_select(0, rows)

    def sample(
        self, logits: Tensor, rows: NDArray[np.int64], positions: NDArray[np.int64]
    ) -> Report:
        """Draws the token at `positions` for each of `rows`. May change `logits`."""
        backend, settings = self._backend, self._settings[rows]
        on_device = self._upload(settings, row=rows, position=positions)
        reports_filtered = settings["reports_filtered"] > 0

        allowed = logits
        if (early := positions < settings["first_stop"]).any():
            allowed = self._without_stop_ids(logits.clone(), rows, early)
            self._without_stop_ids(logits, rows, early & reports_filtered)
        cutoff = report_cutoff = None
        if settings["has_filter"].any():
            filters = (on_device[name] for name in ("scale", "top_k", "top_p", "log_min_p"))
            cutoff = backend.cutoffs(allowed, *filters)
            if reports_filtered.any():
                report_cutoff = cutoff.masked_fill(on_device["reports_filtered"] == 0, -torch.inf)

        keys = self._state.index_select(0, on_device["row"])[:, :2]
        tokens = backend.draw(allowed, on_device["draw_scale"], cutoff, keys)
        backend.advance(self._state, on_device["row"], on_device["position"], tokens)

        top = int(settings["top_logprobs"].max())
        scale = on_device["report_scale"]
        result = report(backend, logits, scale, tokens, top=top, cutoff=report_cutoff)
        if (certain := reports_filtered & (settings["draw_scale"] == 0)).any():
            # A greedy row really samples from a distribution with all its mass on one token.
            replace = upload(certain, logits.device)[:, None] & ~result.logprobs.isnan()
            result.logprobs.masked_fill_(replace, -torch.inf)
            result.logprobs.masked_fill_(replace & (result.ids == tokens[:, None]), 0)
        return result

    def _row_settings(self, draw: Draw) -> tuple[float, ...]:
        params = draw.params
        scale = logit_scale(params.temperature)
        top_k = params.top_k if params.top_k and params.top_k < self._vocab_size else 0
        filters = (params.top_p, math.log(params.min_p) if params.min_p else -math.inf, top_k)
        return (
            scale if params.temperature else 0.0,
            scale,
            1.0 if params.logprob_mode == "raw" else scale,
            *filters,
            params.top_logprobs,
            min(draw.prompt_length + params.min_tokens, 2**31 - 1) if draw.stop_ids else 0,
            filters != (1, -math.inf, 0),
            params.logprob_mode == "filtered",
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

    def _without_stop_ids(
        self, logits: Tensor, rows: NDArray[np.int64], where: NDArray[np.bool_]
    ) -> Tensor:
        cells = [
            index * self._vocab_size + token
            for index in np.flatnonzero(where)
            for token in self._stop_ids[rows[index]]
        ]
        logits.view(-1).index_fill_(0, upload(np.array(cells, np.int64), logits.device), -torch.inf)
        return logits
