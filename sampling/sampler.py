"""Turns a step's logits into tokens and logprobs, each row under its own settings."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.backend import Backend
from rollout.kernels.batch import LISTED_STOP_IDS, Draws, Processors
from rollout.kernels.cuda.copies import upload, upload_into
from rollout.kernels.history import history_hash, history_terms
from rollout.sampling.buffers import Buffers, lay_out, named, plain_settings
from rollout.sampling.inputs import LogitsRows, Sample
from rollout.sampling.logits_processors import LogitsProcessors
from rollout.sampling.logprobs import Report, logit_scale, report
from rollout.sampling.mask import bit_words
from rollout.sampling.noise import stream_key
from rollout.sampling.result_ring import Drawn, ResultRing

_RING_TOP = 20  # The top logprobs that the ring has room for: as many as OpenAI's API allows.


class Variant(NamedTuple):
    """Which kernels a draw launches. Any row of the batch may be the one that needs them."""

    size: int
    processes: bool
    filters: bool
    top: int
    masks: bool
    # No graph is captured with any of these.
    chosen: int = 0
    drafts: bool = False
    constrains: bool = False
    edits_overflow: bool = False
    reports_processed: bool = False
    reports_certainty: bool = False


class StagedDraw(NamedTuple):
    """A batch whose settings are on the device. Each `launch` draws its next tokens."""

    launch: Callable[[], None]
    variant: Variant
    ring: ResultRing
    rows: int

    def results(self, steps: int) -> Drawn:
        """Where the next so many launches put theirs."""
        ring, variant, draws = self.ring, self.variant, steps * self.rows
        records = (ring.take(draws) + np.arange(draws)) % ring.size
        has_extras = bool(variant.top or variant.chosen or variant.masks)
        return Drawn(ring, records.reshape(steps, -1).T.ravel(), has_extras)


class Sampler:
    """Holds the settings of every running row. The noise state, the token counts and the stop check
    advance on the device, so that it can take step after step without the host."""

    def __init__(self, backend: Backend, buffers: Buffers, turn_draws: int) -> None:
        """A turn draws at most `turn_draws` tokens, and two turns may be in flight."""
        self._backend, self.buffers, self._device = backend, buffers, buffers.state.device
        rows, self._vocab_size = buffers.counts.shape
        self._settings = plain_settings(rows)
        self._chosen = [np.empty(0, np.int32)] * rows
        self._processors = LogitsProcessors(buffers.counts)
        self._ring_top = min(_RING_TOP, self._vocab_size)
        self._ring = self._new_ring(2 * turn_draws, self._ring_top, 0, masks=True)

    def admit(self, arrivals: Sequence[tuple[int, Sample, NDArray[np.int32]]]) -> None:
        """Starts each (row, sample, tokens so far)."""
        self._processors.admit(arrivals)
        for row, sample, _ in arrivals:
            self._settings[row] = self._row_settings(row, sample)
            self._chosen[row] = np.array(sample.params.logprob_token_ids, np.int32)
        states = [
            (row, stream_key(sample.seed, sample.sample_index), history_hash(past), past[-1])
            for row, sample, past in arrivals
        ]
        sent = upload(np.array(states, np.int64), self._device)
        self.buffers.state.index_copy_(0, sent[:, 0], sent[:, 1:])

    def accept(
        self, rows: NDArray[np.int64], positions: NDArray[np.int64], tokens: NDArray[np.int32]
    ) -> None:
        """Takes the tokens that were drawn after accepted drafts, which the device passed over."""
        sent = upload(np.vstack((rows, history_terms(positions, tokens))), self._device)
        self.buffers.state[:, 1].index_add_(0, sent[0], sent[1])
        self._processors.accept(rows, tokens)

    def keep(self, rows: Tensor, tokens: Tensor, is_kept: Tensor) -> None:
        """After a draw from `LogitsRows.states`: counts the tokens that are kept, and marks them
        for the host. All is by row of the logits, and on the device."""
        counts, (draws, _) = self.buffers.counts, self.staged_columns(len(rows))
        marks = is_kept.int()
        counts.view(-1).index_add_(0, rows * self._vocab_size + tokens.clamp_min(0), 2 * marks)
        self._ring.record_kept(self._backend, draws.cursors - draws.strides, marks)

    def staged_columns(self, size: int) -> tuple[Draws, Processors]:
        return named(self.buffers.columns, size, self.buffers.edits)[1:]

    def settings_of(self, rows: NDArray[np.int64]) -> NDArray[np.void]:
        return self._settings[rows]

    def needs_token_ids(self, rows: NDArray[np.int64]) -> bool:
        """Whether these rows' grammars or thinking budgets read their tokens on the host."""
        return bool(self._processors.is_constrained[rows].any())

    def can_repeat(self, rows: NDArray[np.int64]) -> bool:
        """Whether a batch of these rows, once staged, may be launched more than once."""
        return not self.needs_token_ids(rows) and self._fits_ring(self._settings[rows])

    def stage(self, batch: LogitsRows, size: int) -> StagedDraw:
        """The launches read the first `size` rows of the buffers' logits, and may change them."""
        settings, count, edits = self._settings[batch.rows], len(batch.rows), self.buffers.edits
        variant, ring = self._variant(batch, settings, size), self._ring
        if not self._fits_ring(settings):
            ring = self._new_ring(count, variant.top, variant.chosen, masks=variant.masks)
        processors = np.empty((0, count), np.int32)
        if variant.processes:
            processors, own_edits = self._processors.lay_out(batch)
            if len(own_edits) > len(edits):
                edits = upload(own_edits, self._device)
                variant = variant._replace(edits_overflow=True)
            elif len(own_edits):
                upload_into(edits.view(-1), own_edits)
        advancing, cursors = batch.rows * (batch.depths == 0), ring.cursor + np.arange(count)
        if batch.states is not None:
            settings["row"] = advancing = batch.states
        draws = np.vstack((advancing, batch.positions, cursors, np.full(count, count)))
        upload_into(self.buffers.columns, lay_out(size, settings, draws, processors))
        launch = partial(self._draw, variant, batch, edits, ring)
        return StagedDraw(launch, variant, ring, count)

    def warmups(self, size: int) -> Iterator[StagedDraw]:
        """A batch of nothing but padding, in each variant that a graph is captured for."""
        none, buffers = np.empty(0, np.int64), self.buffers
        batch = LogitsRows(none, none, none, np.empty(0, np.int32))
        padding = lay_out(size, self._settings[none], np.empty((0, 0), int), np.empty((0, 0), int))
        upload_into(buffers.columns, padding)
        for processes, filters, top, masks in itertools.product((False, True), repeat=4):
            variant = Variant(size, processes, filters, top * self._ring_top, masks)
            launch = partial(self._draw, variant, batch, buffers.edits, self._ring)
            yield StagedDraw(launch, variant, self._ring, 0)

    def _draw(self, variant: Variant, batch: LogitsRows, edits: Tensor, ring: ResultRing) -> None:
        backend, buffers, size = self._backend, self.buffers, variant.size
        settings, draws, processors = named(buffers.columns, size, edits)
        logits = allowed = buffers.logits[:size]
        if variant.processes:
            allowed = buffers.processed[:size]
            backend.process_logits(logits, buffers.counts, draws.positions, processors, allowed)
        if variant.constrains:
            self._processors.constrain(allowed, batch)
        cutoff = None
        if variant.filters:
            filters = settings["scale"], settings["top_k"], settings["top_p"], settings["log_min_p"]
            cutoff = backend.cutoffs(allowed, *filters, buffers.candidates[:size])

        keys = buffers.state.index_select(0, settings["row"])[:, :2]
        if variant.drafts:
            keys[: len(batch.rows), 1].add_(upload(_drafted_history(batch), self._device))
        tokens = backend.draw(allowed, settings["draw_scale"], cutoff, keys)

        if variant.masks:
            wanted = settings["returns_mask"]
            kept = backend.kept_ids(allowed, settings["draw_scale"], cutoff, tokens, wanted)
            ring.record_masks(backend, draws.cursors, *kept)
        if variant.reports_processed:
            torch.where(settings["reports_filtered"][:, None] > 0, allowed, logits, out=logits)
        ring.record(backend, draws.cursors, self._report(variant, batch, settings, cutoff, tokens))
        backend.advance(buffers.state, draws, tokens, buffers.counts if variant.processes else None)

    def _report(
        self,
        variant: Variant,
        batch: LogitsRows,
        settings: dict[str, Tensor],
        cutoff: Tensor | None,
        tokens: Tensor,
    ) -> Report:
        chosen = None
        if variant.chosen:
            table = np.zeros((variant.size, variant.chosen), np.int32)
            for at, row in enumerate(batch.rows.tolist()):
                table[at, : len(self._chosen[row])] = self._chosen[row]
            chosen = upload(table, self._device)
        if cutoff is not None:
            cutoff = cutoff.masked_fill(settings["reports_filtered"] == 0, -torch.inf)
        logits, scale = self.buffers.logits[: variant.size], settings["report_scale"]
        result = report(
            self._backend, logits, scale, tokens, top=variant.top, chosen=chosen, cutoff=cutoff
        )
        if variant.reports_certainty:
            # A greedy row really samples from a distribution with all its mass on one token.
            ids = result.ids if chosen is None else torch.cat((result.ids, chosen), 1)
            is_certain = (settings["reports_filtered"] > 0) & (settings["draw_scale"] == 0)
            replace = is_certain[:, None] & ~result.logprobs.isnan()
            result.logprobs.masked_fill_(replace, -torch.inf)
            result.logprobs.masked_fill_(replace & (ids == tokens[:, None]), 0)
        return result

    def _variant(self, batch: LogitsRows, settings: NDArray[np.void], size: int) -> Variant:
        processes, top = self._processors.apply_to(batch), int(settings["top_logprobs"].max())
        reports_filtered = settings["reports_filtered"] > 0
        return Variant(
            size=size,
            processes=processes,
            filters=bool(settings["has_filter"].any()),
            top=self._ring_top if top and self._fits_ring(settings) else top,
            masks=bool(settings["returns_mask"].any()),
            chosen=int(settings["chosen_count"].max()),
            drafts=batch.states is None and bool(batch.depths.any()),
            constrains=self.needs_token_ids(batch.rows),
            reports_processed=processes and bool(reports_filtered.any()),
            reports_certainty=bool((reports_filtered & (settings["draw_scale"] == 0)).any()),
        )

    def _fits_ring(self, settings: NDArray[np.void]) -> bool:
        is_wide = (settings["top_logprobs"] > self._ring_top) | (settings["chosen_count"] > 0)
        return not is_wide.any()

    def _new_ring(self, records: int, top: int, chosen: int, *, masks: bool) -> ResultRing:
        words = masks * bit_words(self._vocab_size)
        return ResultRing(records, top, chosen, words, pinned=self._device.type == "cuda")

    def _row_settings(self, row: int, sample: Sample) -> tuple[object, ...]:
        params = sample.params
        scale = logit_scale(params.temperature)
        top_k = params.top_k if params.top_k and params.top_k < self._vocab_size else 0
        filters = (params.top_p, math.log(params.min_p) if params.min_p else -math.inf, top_k)
        stop_ids = itertools.chain(sample.stop_ids, itertools.repeat(-1))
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
            row,
            [*itertools.islice(stop_ids, LISTED_STOP_IDS)],
        )


def _drafted_history(batch: LogitsRows) -> NDArray[np.int64]:
    """What the drafts before each draw add to its history, as if they had been drawn."""
    before = batch.positions - 1
    sums = history_terms(before, batch.token_ids[batch.rows, before]).cumsum()
    return np.asarray(sums - sums[np.arange(len(sums)) - batch.depths])
