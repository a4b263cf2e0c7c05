"""Lays a plan out as the arrays that the forward pass reads."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout.engine.cache.pages import SPARE_PAGE
from rollout.engine.scheduling.plan import NO_LORA, Plan
from rollout.kernels.batch import LAST_DRAWN
from rollout.kernels.layout import PAGE, Spans, unroll

SHARED_COLUMNS, POSITION_COLUMN, LORA_COLUMN = 4, 2, 3


def slot_mapping(block_tables: NDArray[np.int32], entries: Any, positions: Any) -> NDArray[Any]:
    """By cache group: where in the KV pool the tokens at these positions of these entries lie."""
    slots: NDArray[Any] = block_tables[:, entries, positions // PAGE] * PAGE + positions % PAGE
    return slots


@dataclass(frozen=True)
class Inputs:
    spans: Spans
    columns: NDArray[np.int32]  # As in `Backend.next_inputs`.
    states: NDArray[np.int64]  # [(state slot, lag, depth), entries], as `run_table` takes them.
    has_lora: bool = False

    @classmethod
    def of(cls, plan: Plan) -> "Inputs":
        spans = Spans(plan.starts, plan.counts, plan.block_tables, np.array([plan.horizon]))
        inputs = cls._lay_out(spans, plan.token_ids, plan.rows, plan.lora_slots)
        if plan.states is not None:
            inputs.states[:2], inputs.states[2] = plan.states, plan.depths
        return inputs

    @classmethod
    def of_drafts(cls, plan: Plan, width: int, states: NDArray[np.int64]) -> "Inputs":
        """So many entries for each row, with their tokens in these sampler states. Their positions
        and slots are left for the device to set, anywhere within the row's reach."""
        assert plan.reach is not None
        entry, depths = unroll(np.full(len(plan.rows), width))
        starts, tables = plan.starts[entry], plan.block_tables[:, entry]
        spans = Spans(starts, np.ones_like(entry), tables, plan.reach[entry] - starts, width)
        inputs = cls._lay_out(
            spans, np.full_like(entry, LAST_DRAWN), states, plan.lora_slots[entry]
        )
        if plan.states is not None:
            inputs.states[:2], inputs.states[2] = plan.states[:, entry], depths
        return inputs

    @classmethod
    def idle(cls, groups: int, counts: list[int], start: int = 0, width: int = 1) -> "Inputs":
        """Entries of these lengths that touch only the spare row and the spare page."""
        zeros = np.zeros(len(counts), np.int64)
        shape = groups, len(counts), -(-(start + max(counts)) // PAGE)
        tables = np.full(shape, SPARE_PAGE, np.int32)
        spans = Spans(zeros + start, np.array(counts), tables, width=width)
        return cls._lay_out(spans, np.zeros(sum(counts), np.int32), zeros, zeros + NO_LORA)

    @classmethod
    def _lay_out(cls, spans: Spans, token_ids: Any, rows: Any, lora_slots: Any) -> "Inputs":
        entry, nth = unroll(spans.counts)
        positions = spans.starts[entry] + nth
        slots = slot_mapping(spans.block_tables, entry, positions)
        next_tiles = np.minimum(positions // PAGE + 1, spans.block_tables.shape[2] - 1)
        next_pages = spans.block_tables[:, entry, next_tiles]
        columns = token_ids, rows[entry], positions, lora_slots[entry], slots, next_pages
        states, has_lora = np.zeros((3, len(rows)), np.int64), bool(lora_slots.max() > NO_LORA)
        return cls(spans, np.vstack(columns, dtype=np.int32), states, has_lora)

    @property
    def tokens(self) -> int:
        return len(self.columns[0])

    @property
    def is_decode(self) -> bool:
        return self.tokens == len(self.spans.counts)

    def padded(self, size: int) -> "Inputs":
        """Adds one-token entries at position 0 of the spare row and page, both number 0."""
        if size == self.tokens:
            return self

        def extended(array: NDArray[Any], axis: int, value: Any) -> NDArray[Any]:
            shape = [*array.shape]
            shape[axis] = size - self.tokens
            return np.concatenate((array, np.full(shape, value, array.dtype)), axis)

        spans = self.spans
        spans = replace(
            spans,
            starts=extended(spans.starts, 0, 0),
            counts=extended(spans.counts, 0, 1),
            block_tables=extended(spans.block_tables, 1, SPARE_PAGE),
            horizon=spans.horizon if len(spans.horizon) == 1 else extended(spans.horizon, 0, 1),
        )
        columns = extended(self.columns, 1, 0)
        columns[LORA_COLUMN, self.tokens :] = NO_LORA
        return replace(self, spans=spans, columns=columns, states=extended(self.states, 1, 0))
