"""The results of a launched step, on their way to the host."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.execution.routes import Routed
from rollout.engine.scheduling.plan import Plan, ScoredRun
from rollout.engine.task import Task
from rollout.kernels.cuda.copies import download
from rollout.sampling.logprobs import Report


class ScoredGroup(NamedTuple):
    """Runs with the same settings, whose lines follow one another in the report."""

    runs: list[ScoredRun[Task]]
    report: Report


class StepOutput:
    """Call `wait` before reading it or dropping it. The reports then hold arrays."""

    def __init__(
        self,
        plan: Plan[Task],
        drawn: Report | None,
        scored: list[ScoredGroup],
        routed: Routed | None,
    ) -> None:
        self.plan = plan
        self._drawn = drawn and drawn.map(download)
        self._scored = [ScoredGroup(runs, report.map(download)) for runs, report in scored]
        self._routed = routed and routed._replace(experts=download(routed.experts))
        self._done: torch.Event | None = None

    def track(self, stream: torch.cuda.Stream) -> None:
        self._done = stream.record_event()

    def is_ready(self) -> bool:
        return self._done is None or self._done.query()

    def wait(self) -> None:
        if self._done is not None:
            self._done.synchronize()

    def drawn(self) -> Report | None:
        """One line per drawing entry."""
        return self._drawn and self._drawn.map(Tensor.numpy)

    def routed(self) -> dict[int, NDArray[Any]]:
        """By line, for the rows that want them: the experts of the tokens before the drawn one."""
        if self._routed is None:
            return {}
        lines, counts, experts = self._routed
        return dict(zip(lines.tolist(), np.split(experts.numpy(), counts.cumsum()), strict=False))

    def scored(self) -> Iterator[tuple[ScoredRun[Task], Report, slice]]:
        """Each run, with a report and its lines there."""
        for runs, report in self._scored:
            arrays, start = report.map(Tensor.numpy), 0
            for run in runs:
                yield run, arrays, slice(start, start + len(run.targets))
                start += len(run.targets)
