"""The results of a launched step, on their way to the host."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.engine.scheduling.plan import Plan, Results, ScoredRun
from rollout.engine.task import Task
from rollout.sampling.logprobs import Report


@dataclass(frozen=True)
class ScoredGroup:
    """Runs with the same settings, whose lines follow one another in the report."""

    runs: list[ScoredRun[Task]]
    report: Report


class Handle:
    def __init__(self, plan: Plan[Task], drawn: Report | None, scored: list[ScoredGroup]) -> None:
        self.plan = plan
        self._drawn = drawn and _to_host(drawn)
        self._scored = [ScoredGroup(group.runs, _to_host(group.report)) for group in scored]
        self._done: torch.Event | None = None

    def track(self, stream: torch.cuda.Stream) -> None:
        self._done = stream.record_event()

    def is_ready(self) -> bool:
        return self._done is None or self._done.query()

    def wait(self) -> None:
        if self._done is not None:
            self._done.synchronize()

    def drawn(self) -> Results | None:
        """One line per drawing entry. Call `wait` first."""
        return None if self._drawn is None else _arrays(self._drawn)

    def scored(self) -> Iterator[tuple[ScoredRun[Task], Results]]:
        for group in self._scored:
            results, start = _arrays(group.report), 0
            for run in group.runs:
                yield run, results.lines(start, len(run.targets))
                start += len(run.targets)


def _to_host(report: Report) -> Report:
    def copy(tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True)

    entropy = None if report.entropy is None else copy(report.entropy)
    return Report(copy(report.ids), copy(report.logprobs), entropy)


def _arrays(report: Report) -> Results:
    entropy = None if report.entropy is None else report.entropy.numpy()
    return Results(report.ids.numpy(), report.logprobs.numpy(), entropy)
