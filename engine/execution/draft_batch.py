"""A batch that a draft head runs on the device: each step guesses, checks and accepts by itself.

A step is the head's guesses, the policy's and the sampler's usual graphs over a row's last token
and its drafts, and the head's pass over what was drawn. Only the device knows how far a row has
come, so it looks up each token's position and slot in a table staged for the whole horizon.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.cache.pages import SPARE_PAGE
from rollout.engine.execution.cuda_graphs import CudaGraphs, Launch
from rollout.engine.execution.head_runner import HeadRunner
from rollout.engine.execution.inputs import POSITION_COLUMN, SHARED_COLUMNS, Inputs, slot_mapping
from rollout.engine.execution.scratch import PLACES
from rollout.engine.scheduling.plan import Plan
from rollout.kernels.batch import DONE
from rollout.kernels.cuda.copies import upload_into
from rollout.kernels.layout import PAGE
from rollout.sampling.buffers import lay_out, named
from rollout.sampling.sampler import Sampler


class _Staged(NamedTuple):
    guess: Launch
    move_on: Launch
    extend: Launch
    prepare: Launch
    accept: Launch
    follow: Launch


class DraftBatch:
    """Its tensors are by row. The spare row stands for padding, and takes the writes that no row
    should get.

    - `places`: (position, slot, whether that is within the row's reach), for each row in turn.
    - `cursors`: where in `places` a row's last token is, and where its latest draft is.
    - `chain`: a row's sampler state after each number of drafts, and lastly after its latest.

    Each entry of the policy's step draws from a sampler state of its own, which starts as a link
    of the chain. The last accepted entry's becomes the row's.
    """

    _staged: _Staged

    def __init__(self, head: HeadRunner, sampler: Sampler, policy_inputs: Tensor) -> None:
        self._head, self._sampler, self._policy_inputs = head, sampler, policy_inputs
        self._scratch, self._state = head.scratch, sampler.buffers.state
        self.first_state = len(head.scratch.states)  # The first entry's, after those of the rows.

    def stage(self, plan: Plan, inputs: Inputs) -> None:
        """`inputs` are the policy's, padded."""
        assert plan.reach is not None
        count, scratch = len(plan.rows), self._scratch
        positions = plan.starts[:, None] + np.arange(PLACES)
        is_within = positions < plan.reach[:, None]
        positions = np.minimum(positions, plan.reach[:, None] - 1)
        slots = slot_mapping(plan.block_tables, np.arange(count)[:, None], positions)[0]
        places = np.zeros((1 + count, PLACES, 3), np.int32)
        places[1:] = np.stack(
            (positions, np.where(is_within, slots, SPARE_PAGE * PAGE), is_within), -1
        )
        upload_into(scratch.places.view(-1), places)
        cursors = np.zeros(self.first_state, np.int64)
        cursors[plan.rows] = PLACES * np.arange(1, 1 + count)
        upload_into(scratch.cursors[0], cursors)
        by_row = Inputs.of_drafts(plan, 1, plan.rows).padded(self._head.graphs.padded_size(count))
        self._staged = self._stage(plan.rows, plan.width, by_row, inputs)

    def propose(self, width: int) -> None:
        """Drafts, and lays the drafts out for the policy and the sampler."""
        run, staged, (cursors, latest) = self._head.graphs.run, self._staged, self._scratch.cursors
        chain = self._scratch.chain
        self._head.refresh_vocabulary()
        chain[:: len(chain) - 1].copy_(self._state[: self.first_state])
        latest.copy_(cursors)
        for depth in range(1, width):
            if depth > 1:
                run(staged.move_on)
                run(staged.extend)
            run(staged.guess)
            chain[depth].copy_(chain[-1])
        run(staged.prepare)

    def accept(self) -> None:
        """Call it after the draws."""
        self._head.graphs.run(self._staged.accept)
        self._head.graphs.run(self._staged.follow)

    def capture_graphs(self, sizes: list[int], warmups: list[Inputs]) -> None:
        graphs = self._head.graphs = CudaGraphs(sizes)
        for inputs in warmups:
            for each in (*self._padding(inputs), self._guess_launch(inputs.tokens, filters=True)):
                graphs.capture(each)

    def rehearsal(self, inputs: Inputs, *, guesses: bool) -> list[Callable[[], None]]:
        """For timing: the launches for one more draft, or else the head's others in a step."""
        staged = self._padding(inputs)
        return [
            partial(self._head.graphs.run, each) for each in (staged[:3] if guesses else staged[3:])
        ]

    def _padding(self, inputs: Inputs) -> _Staged:
        scratch = self._scratch
        for each in (scratch.places, scratch.cursors, scratch.chain, self._state[0]):
            each.zero_()
        self._head.refresh_vocabulary()
        next(self._sampler.warmups(inputs.tokens))
        by_row = replace(inputs, spans=replace(inputs.spans, width=1))
        return self._stage(np.empty(0, np.int64), 1, by_row, inputs)

    def _stage(
        self, rows: NDArray[np.int64], width: int, by_row: Inputs, inputs: Inputs
    ) -> _Staged:
        head, scratch, size, row_size = self._head, self._scratch, inputs.tokens, by_row.tokens
        entries = np.zeros((3, len(scratch.entries) // 3), np.int64)
        entries[0, : len(rows)] = rows
        entries[1:, : len(rows) * width] = rows.repeat(width), np.tile(range(width), len(rows))
        own_rows, *by_entry = upload_into(scratch.entries, entries)
        by_entry = [each[:size] for each in by_entry]
        settings = self._sampler.settings_of(rows)
        settings["top_k"] *= settings["top_k"] < len(scratch.ids)
        draws = rows[None], np.empty((0, len(rows)), np.int32)
        upload_into(scratch.guess_columns, lay_out(row_size, settings, *draws))
        return _Staged(
            self._guess_launch(row_size, filters=bool(settings["has_filter"].any())),
            Launch(partial(self._move_on, own_rows[:row_size]), ("move on", row_size)),
            head.stage_extend(by_row, scratch.chain[-1], own_rows[:row_size]),
            Launch(partial(self._prepare, *by_entry), ("prepare", size)),
            Launch(partial(self._accept, *by_entry), ("accept", size)),
            head.stage_follow(inputs, self._state),
        )

    def _guess_launch(self, size: int, *, filters: bool) -> Launch:
        return Launch(partial(self._guess, size, filters), ("guess", size, filters))

    def _guess(self, size: int, filters: bool) -> None:
        """Draws as the sampler would from the head's logits, and with its noise."""
        backend, scratch, buffers = self._head.backend, self._scratch, self._sampler.buffers
        settings, draws, _ = named(scratch.guess_columns, size, buffers.edits)
        rows, latest, state = scratch.entries[:size], scratch.cursors[1], scratch.chain[-1]
        logits, cutoff = self._head.logits(rows), None
        if filters:
            limits = settings["scale"], settings["top_k"], settings["top_p"], settings["log_min_p"]
            cutoff = backend.cutoffs(logits, *limits)
        keys = state[rows][:, :2]
        tokens = backend.draw(logits, settings["draw_scale"], cutoff, keys, scratch.ids)
        draws.positions.copy_(scratch.places[latest.add_(1)[rows], 0])
        backend.advance(state, draws, tokens, None)

    def _move_on(self, rows: Tensor) -> None:
        """The head has a draft at the position before the policy does."""
        scratch = self._scratch
        _place(scratch.extend.inputs, scratch.places[scratch.cursors[1][rows] - 1])

    def _prepare(self, rows: Tensor, depths: Tensor) -> None:
        scratch, size = self._scratch, len(rows)
        places, own = scratch.places[scratch.cursors[0][rows] + depths], self._own_states(size)
        own.copy_(scratch.chain[depths, rows])
        own[:, 2].masked_fill_(places[:, 2] == 0, DONE)
        scratch.targets[:size].copy_(own[:, 2])  # For `_accept`, which then puts the targets there.
        _place(self._policy_inputs, places)
        _place(scratch.follow.inputs, places)
        draws, processors = self._sampler.staged_columns(size)
        torch.add(places[:, 0], 1, out=draws.positions)
        processors.drafted.copy_(own[:, 2].clamp_min(0))

    def _accept(self, rows: Tensor, depths: Tensor) -> None:
        scratch, size = self._scratch, len(rows)
        own, given, is_draft = self._own_states(size), scratch.targets[:size], depths > 0
        is_wrong = (given == DONE) | (is_draft & (given != own[:, 2].roll(1)))
        wrongs = is_wrong.cumsum(0)
        leaders = torch.arange(size, device=rows.device) - depths
        is_kept = wrongs == (wrongs - is_wrong.long())[leaders]
        is_last = is_kept & ~(is_kept & is_draft).roll(-1)
        targets = torch.mul(rows, is_last, out=given)
        self._state.index_copy_(0, targets, own.clone())
        scratch.cursors[0].index_add_(0, rows, is_kept.long())
        self._sampler.keep(rows, own[:, 2], is_kept)

    def _own_states(self, size: int) -> Tensor:
        return self._state[self.first_state :][:size]


def _place(buffer: Tensor, places: Tensor) -> None:
    """Writes the positions and slots of staged `Inputs`, which have one cache group."""
    columns = buffer[: (SHARED_COLUMNS + 2) * len(places)].view(-1, len(places))
    columns[POSITION_COLUMN :: SHARED_COLUMNS - POSITION_COLUMN].copy_(places[:, :2].T)
