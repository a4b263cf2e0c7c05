"""The results of a launched turn, on their way to the host and into each sequence's columns."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.scheduling.plan import Plan, ScoredRun
from rollout.engine.sequence import Sequence
from rollout.kernels.cuda.copies import download
from rollout.sampling.logprobs import Report
from rollout.sampling.params import SamplingParams, chosen_count
from rollout.sampling.result_ring import Drawn

Columns = dict[str, NDArray[Any]]


class StepOutput:
    """Call `wait` before reading it or dropping it."""

    def __init__(
        self,
        plan: Plan,
        drawn: Drawn | None,
        scored: list[tuple[list[ScoredRun], Report]],
        experts: Tensor | None,
        stream: torch.cuda.Stream | None,
        nearly_done: torch.cuda.Event | None,
    ) -> None:
        """Each report in `scored` has its runs' rows one after another, and `experts` has each
        drawing entry's `plan.experts_reported()` tokens."""
        self.plan, self.drawn = plan, drawn
        self._scored = [(runs, report.map(download)) for runs, report in scored]
        self._experts = None if experts is None else download(experts)
        self._done, self._nearly_done = stream and stream.record_event(), nearly_done
        self.has_extras = experts is not None or (drawn is not None and drawn.has_extras)

    def is_ready(self) -> bool:
        return self._done is None or self._done.query()

    def wait(self) -> None:
        if self._done is not None:
            self._done.synchronize()

    def wait_until_nearly_done(self) -> None:
        """Leaves the device a third of the turn's steps to run, or its only one."""
        if self._nearly_done is not None:
            self._nearly_done.synchronize()

    def keep_accepted(self) -> NDArray[np.int64]:
        """Under a draft head. Returns how many tokens each entry drew in each step."""
        assert self.drawn is not None
        self.drawn, runs = self.drawn.kept_first(self.plan.width, self.plan.steps)
        return runs

    def append_extras(self, sequences: list[Sequence | None], kept: NDArray[np.int64]) -> None:
        """Gives each drawing entry's sequence what else it asked for, at the draws kept."""
        if not self.has_extras or self.drawn is None:
            return
        plan, report = self.plan, self.drawn.report()
        reported = plan.experts_reported()
        expert_starts = reported.cumsum() - reported
        for at, count in enumerate(np.bincount(kept // plan.steps).tolist()):
            if not count or (sequence := sequences[at]) is None:
                continue
            draws = slice(at * plan.steps, at * plan.steps + count)
            columns = _extras(sequence.params, report, draws)
            if sequence.params.return_mask:
                columns |= self.drawn.masks(draws)
            if self._experts is not None and sequence.params.return_experts:
                own = self._experts.numpy()[expert_starts[at] :]
                columns["experts"] = own[: plan.expert_counts[at] + count - 1]
            sequence.output.append(**columns)

    def scored(self) -> Iterator[tuple[ScoredRun, NDArray[np.float32], Columns]]:
        """Each run, with its targets' logprobs and what else it asked for."""
        for runs, tensors in self._scored:
            report, start = tensors.map(Tensor.numpy), 0
            for run in runs:
                rows = slice(start, start := start + len(run.targets))
                yield run, report.logprobs[rows, 0], _extras(run.sequence.params, report, rows)


def _extras(params: SamplingParams, report: Report, rows: slice) -> Columns:
    """The report may be wider than these settings ask, for a neighbour's sake."""
    columns = {}
    if top := params.top_logprobs:
        columns["top_ids"] = report.ids[rows, 1 : 1 + top]
        columns["top_logprobs"] = report.logprobs[rows, 1 : 1 + top]
    if chosen := chosen_count(params):
        columns["chosen_logprobs"] = report.logprobs[rows, report.ids.shape[1] :][:, :chosen]
    if report.entropy is not None:
        columns["entropy"] = report.entropy[rows]
    return columns
