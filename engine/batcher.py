"""Drives jobs through the scheduler and the runner, and tells their listeners."""

from collections import deque
from collections.abc import Iterable

from rollout.engine.execution.handle import Handle
from rollout.engine.execution.runner import Runner
from rollout.engine.scheduling.plan import Plan, Results
from rollout.engine.scheduling.scheduler import Scheduler
from rollout.engine.scheduling.sequence import Ending
from rollout.engine.task import Job, Task
from rollout.errors import EngineStateError

_STEPS_IN_FLIGHT = 2  # The host plans one step while the device runs the one before.


class Batcher:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self.scheduler: Scheduler[Task] = Scheduler(runner.limits)
        self._in_flight: deque[tuple[Handle, int]] = deque()

    @property
    def is_busy(self) -> bool:
        return bool(self._in_flight)

    def step(self, version: int) -> None:
        """Launches a step on weights of this version, and commits the one before."""
        try:
            plan = self.scheduler.plan()
            if plan is not None:
                self._in_flight.append((self._runner.launch(plan), version))
        except Exception as error:
            self._fail_all(error)
        else:
            self.collect(leave=0 if plan is None else _STEPS_IN_FLIGHT - 1)

    def collect(self, leave: int = 0) -> None:
        """Commits results, oldest first, until at most `leave` unfinished steps are out."""
        flights = self._in_flight
        try:
            while flights and (len(flights) > leave or flights[0][0].is_ready()):
                self._commit(*flights.popleft())
        except Exception as error:
            self._fail_all(error)

    def abort(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.ending is None:
                self.scheduler.end(job, Ending("abort"))
                job.task.listener.ended(job)

    def fail(self, jobs: Iterable[Job], error: BaseException) -> None:
        for job in jobs:
            self.scheduler.end(job, Ending("error", error=str(error)))
            job.task.listener.failed(job, error)

    def follow(self, jobs: Iterable[Job]) -> None:
        """Reports each job's output so far to its listener, and from now on every new token."""
        for job in jobs:
            if job.ending is None and job.task.streamed is None:
                job.task.streamed = 0
                self._stream(job)

    def _commit(self, handle: Handle, version: int) -> None:
        handle.wait()
        plan, scheduler = handle.plan, self.scheduler
        if (drawn := handle.drawn()) is not None:
            if drawn.ids.shape[1] > 1:
                self._record_top(plan, drawn)
            for job in scheduler.commit_draws(plan, drawn.ids[:, 0], drawn.logprobs[:, 0], version):
                job.task.listener.ended(job)
            for job in scheduler.running:
                self._stream(job)
        for run, results in handle.scored():
            if scheduler.sequences_of(plan, [run.entry]) != [None]:
                run.sequence.task.record(run.offset, results)
                if scheduler.commit_scores(plan, run, results.logprobs[:, 0], version):
                    run.sequence.task.listener.ended(run.sequence)

    def _record_top(self, plan: Plan[Task], drawn: Results) -> None:
        lines = zip(drawn.ids[:, 1:].copy(), drawn.logprobs[:, 1:].copy(), strict=True)
        for job, line in zip(self.scheduler.sequences_of(plan, plan.drawing), lines, strict=True):
            if job is not None:
                job.task.append_top(*line)

    def _stream(self, job: Job) -> None:
        if job.task.streamed is not None:
            news = self.scheduler.output(job, job.task.streamed)
            job.task.streamed += len(news.tokens)
            if len(news.tokens):
                job.task.listener.progressed(job, news)

    def _fail_all(self, cause: Exception) -> None:
        """Pages may have been published but never written, so the scheduler starts afresh."""
        error = EngineStateError(f"a step failed with {type(cause).__name__}: {cause}")
        error.__cause__ = cause
        broken, self.scheduler = self.scheduler, Scheduler(self._runner.limits)
        self.scheduler.counters = broken.counters
        self._in_flight.clear()
        for job in (*broken.running, *broken.waiting):
            job.row = None
            self.fail([job], error)
