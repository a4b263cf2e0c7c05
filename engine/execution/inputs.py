"""Lays a plan out as the arrays that the forward pass reads."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout.engine.cache.pages import SPARE_PAGE
from rollout.engine.scheduling.plan import Plan
from rollout.kernels.layout import PAGE, Spans, unroll


@dataclass(frozen=True)
class Inputs:
    spans: Spans
    columns: NDArray[np.int32]  # [(token, row, position, slot), tokens]
    is_adapted: bool = False  # Whether any row has an adapter.

    @classmethod
    def of(cls, plan: Plan[Any]) -> "Inputs":
        return cls._lay_out(Spans(plan.starts, plan.counts, plan.pages), plan.rows, plan.tokens)

    @classmethod
    def idle(cls, counts: list[int], start: int = 0) -> "Inputs":
        """Rows of these lengths that touch only the spare page."""
        zeros = np.zeros(len(counts), np.int64)
        pages = np.full((len(counts), -(-(start + max(counts)) // PAGE)), SPARE_PAGE, np.int32)
        tokens = np.zeros(sum(counts), np.int32)
        return cls._lay_out(Spans(zeros + start, np.array(counts), pages), zeros, tokens)

    @classmethod
    def _lay_out(cls, spans: Spans, rows: NDArray[np.int64], tokens: NDArray[np.int32]) -> "Inputs":
        entry, nth = unroll(spans.counts)
        positions = spans.starts[entry] + nth
        slots = spans.pages[entry, positions // PAGE] * PAGE + positions % PAGE
        return cls(spans, np.vstack((tokens, rows[entry], positions, slots), dtype=np.int32))

    @property
    def tokens(self) -> int:
        return len(self.columns[0])

    @property
    def is_decode(self) -> bool:
        return self.tokens == len(self.spans.counts)

    def padded(self, rows: int) -> "Inputs":
        """Adds one-token rows at position 0 of the spare page, whose number is 0 too."""
        extra = rows - len(self.spans.counts)

        def extended(array: NDArray[Any], value: int) -> NDArray[Any]:
            return np.concatenate((array, np.full((extra, *array.shape[1:]), value, array.dtype)))

        spans = self.spans
        spans = Spans(
            extended(spans.starts, 0), extended(spans.counts, 1), extended(spans.pages, SPARE_PAGE)
        )
        return replace(
            self, spans=spans, columns=np.ascontiguousarray(extended(self.columns.T, 0).T)
        )
