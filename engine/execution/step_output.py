"""The results of a launched step, on their way to the host and into each sequence's columns."""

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
from rollout.sampling.mask import compact
from rollout.sampling.params import SamplingParams

Columns = dict[str, NDArray[Any]]


class StepOutput:
    """Call `wait` before reading it or dropping it."""

    def __init__(
        self,
        plan: Plan,
        drawn: Report | None,
        scored: list[tuple[list[ScoredRun], Report]],
        experts: Tensor | None,
        stream: torch.cuda.Stream | None,
    ) -> None:
        """`drawn` has a row for each drawing entry. Each report in `scored` has its runs' rows one
        after another, and `experts` has each drawing entry's `plan.expert_counts` tokens."""
        self.plan = plan
        self._drawn = drawn and drawn.map(download)
        self._scored = [(runs, report.map(download)) for runs, report in scored]
        self._experts = None if experts is None else download(experts)
        self._done = stream and stream.record_event()
        is_wide = drawn is not None and (drawn.logprobs.shape[1] > 1 or drawn.kept is not None)
        self.has_extras = is_wide or experts is not None

    def is_ready(self) -> bool:
        return self._done is None or self._done.query()

    def wait(self) -> None:
        if self._done is not None:
            self._done.synchronize()

    def drawn(self) -> tuple[NDArray[np.int32], NDArray[np.float32]] | None:
        """Each drawing entry's token and its logprob."""
        if self._drawn is None:
            return None
        return self._drawn.ids.numpy()[:, 0], self._drawn.logprobs.numpy()[:, 0]

    def append_extras(self, sequences: list[Sequence | None], kept: NDArray[np.int64]) -> None:
        """Gives the sequences of these drawing entries what else they asked for."""
        if not self.has_extras or self._drawn is None:
            return
        report = self._drawn.map(Tensor.numpy)
        owners = [(row, owner) for row in kept.tolist() if (owner := sequences[row])]
        for row, sequence in owners:
            sequence.output.append(**_extras(sequence.params, report, slice(row, row + 1)))
        if masked := {row: each for row, each in owners if each.params.return_mask}:
            for sequence, words in zip(
                masked.values(), compact(report.kept[[*masked]]), strict=True
            ):
                sequence.output.append(mask_words=words, mask_sizes=np.array([len(words)]))
        if self._experts is not None:
            experts = np.split(self._experts.numpy(), self.plan.expert_counts.cumsum())
            for row, sequence in owners:
                if sequence.params.return_experts:
                    sequence.output.append(experts=experts[row])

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
    if chosen := len(params.logprob_token_ids):
        columns["chosen_logprobs"] = report.logprobs[rows, report.ids.shape[1] :][:, :chosen]
    if report.entropy is not None:
        columns["entropy"] = report.entropy[rows]
    return columns
