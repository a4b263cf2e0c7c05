"""One step of the engine: plan, launch, and commit the results of the step before."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout.engine.drafting.drafter import Tokens
from rollout.engine.drafting.speculator import Speculator
from rollout.engine.execution.step_output import StepOutput
from rollout.engine.execution.stored import StoredModel
from rollout.engine.execution.worker import Worker
from rollout.engine.options import Options
from rollout.engine.parallel.group import TPGroup
from rollout.engine.scheduling.plan import Plan
from rollout.engine.scheduling.scheduler import Scheduler
from rollout.engine.sequence import Ending
from rollout.engine.task import Job, Task
from rollout.errors import EngineStateError
from rollout.sampling.logprobs import Report
from rollout.sampling.mask import compact

_STEPS_IN_FLIGHT = 2  # The host plans one step while the device runs the one before.


_COUNTERS = (
    "steps", "prompt_tokens", "cached_tokens", "generated_tokens", "scored_tokens", "preemptions",
    "drafted_tokens", "accepted_tokens",
)  # fmt: skip


class Core:
    """The loop's `Batcher` on this process's device. Only the loop's thread calls it."""

    def __init__(
        self, config: Any, options: Options, draft: StoredModel | None, team: TPGroup
    ) -> None:
        self.worker = worker = Worker(config, options, draft, team)
        self._policy = worker.policy
        self._speculator = Speculator.of(worker)
        self.scheduler: Scheduler[Task] = Scheduler(worker.limits)
        self._in_flight: deque[tuple[StepOutput, int]] = deque()
        self._untold: deque[Job] = deque()  # They have left the scheduler, and nobody knows yet.
        self._device_error: RuntimeError | None = None

    @property
    def is_empty(self) -> bool:
        return self.scheduler.is_empty

    def has_work(self, *, may_launch: bool) -> bool:
        return bool(self._in_flight) or (may_launch and not self.is_empty)

    def unfinished(self) -> list[Job]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    def add(self, jobs: list[Job]) -> None:
        for job in jobs:
            self.scheduler.add(job)

    def step(self, version: int, *, may_launch: bool) -> None:
        """Launches a step on weights of this version, and commits the one before."""
        try:
            if (plan := self._plan() if may_launch and not self.is_empty else None) is not None:
                self._in_flight.append((self._launch(plan), version))
            self._commit_until(0 if plan is None or plan.has_drafts else _STEPS_IN_FLIGHT - 1)
        except Exception as error:
            self.fail_all(_step_failure(error))
        # An engine outlives a step that fails, but neither its device nor one of its ranks.
        self.worker.team.check()
        if self._device_error is not None:
            raise self._device_error

    def collect(self) -> None:
        """Waits for every step that is out, and commits it."""
        try:
            self._commit_until(0)
        except Exception as error:
            self.fail_all(_step_failure(error))

    def abort(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.ending is None:
                self.scheduler.end(job, Ending("abort"))
                job.task.listener.ended(job)

    def fail(self, jobs: Iterable[Job], error: BaseException) -> None:
        for job in jobs:
            self.scheduler.end(job, Ending("error", error=str(error)))
            job.task.listener.failed(job, error)

    def fail_all(self, error: BaseException) -> None:
        """Pages may have been published but never written, so the scheduler starts afresh."""
        try:
            self.worker.synchronize()  # Results may still be on their way.
        except RuntimeError as device_error:
            self._device_error = device_error
        broken, self.scheduler = self.scheduler, Scheduler(self.scheduler.limits)
        self.scheduler.counters = broken.counters
        jobs = [*self._untold, *broken.running, *broken.waiting]
        self._in_flight.clear()
        self._untold.clear()
        for job in jobs:
            job.row = None
        self.fail(jobs, error)

    def stats(self) -> dict[str, int]:
        scheduler, limits = self.scheduler, self.scheduler.limits
        return {name: scheduler.counters[name] for name in _COUNTERS} | {
            "running": len(scheduler.running),
            "kv_tokens": limits.pages * limits.page_size,
            "kv_tokens_used": scheduler.pages_in_use * limits.page_size,
        }

    def close(self) -> None:
        self.collect()
        self.worker.close()

    def stream(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.ending is None and job.task.streamed is None:
                job.task.streamed = 0
                self._stream(job)

    def _plan(self) -> Plan[Task] | None:
        if (speculator := self._speculator) is None:
            return self.scheduler.plan()
        if self._in_flight and speculator.is_worth_a_wait(self.scheduler):
            self._commit_until(0)
        plan = self.scheduler.plan()
        return plan if plan is None or self._in_flight else speculator.extend(plan, self.scheduler)

    def _launch(self, plan: Plan[Task]) -> StepOutput:
        hidden = self._policy.launch(plan)
        if self._policy.sampler.steering.reads_text(plan.rows[plan.drawing]):
            self._commit_until(0)  # The device has this step's layers to run meanwhile.
        handle = self._policy.finish(plan, hidden, self.scheduler.text)
        if self._speculator is not None:
            self._speculator.follow(plan, hidden)
        return handle

    def _commit_until(self, most: int) -> None:
        """Commits results, oldest first, until at most so many unfinished steps are out."""
        flights = self._in_flight
        while flights and (len(flights) > most or flights[0][0].is_ready()):
            flights[0][0].wait()
            handle, version = flights.popleft()
            self.worker.team.check()  # A step that lost a rank ends with made-up values.
            if (drawn := handle.drawn()) is not None:
                self._commit_draws(handle, drawn, version)
            self._commit_scores(handle, version)

    def _commit_draws(self, handle: StepOutput, drawn: Report, version: int) -> None:
        plan, routed = handle.plan, handle.routed()
        scheduler, tokens, logprobs = self.scheduler, drawn.ids[:, 0], drawn.logprobs[:, 0]
        has_extras = drawn.logprobs.shape[1] > 1 or drawn.kept is not None or bool(routed)
        has_extras |= self._policy.adapters is not None
        jobs = scheduler.sequences_of(plan, plan.drawing) if has_extras else []
        lines, ended = scheduler.commit_draws(plan, tokens, logprobs, version)
        self._untold += ended
        if has_extras:
            _keep_extras(jobs, lines, drawn, routed)
        if self._speculator is not None and len(lines):
            entries = plan.drawing[lines]
            rows, positions = plan.rows[entries], plan.ends[entries]
            if (late := plan.depths[entries] > 0).any():
                self._policy.sampler.accept(rows[late], positions[late], tokens[lines[late]])
            new = Tokens(rows, positions, scheduler.text)
            self._speculator.drafter.learn(new, logprobs[lines])
        while self._untold:
            self._untold[0].task.listener.ended(self._untold[0])
            self._untold.popleft()
        for job in scheduler.running:
            self._stream(job)

    def _commit_scores(self, handle: StepOutput, version: int) -> None:
        for run, report, lines in handle.scored():
            job, plan = run.sequence, handle.plan
            if self.scheduler.sequences_of(plan, [run.entry]) == [None]:
                continue
            if (extras := job.task.extras) is not None:
                if run.offset == 0:  # A preempted job is scored again from its start.
                    extras.clear()
                extras.append(report, lines)
                if job.task.adapter is not None:
                    extras.adapter_versions.append(job.task.adapter.version)
            if self.scheduler.commit_scores(plan, run, report.logprobs[lines, 0], version):
                job.task.listener.ended(job)

    def _stream(self, job: Job) -> None:
        if job.task.streamed is not None:
            news = self.scheduler.output(job, job.task.streamed)
            job.task.streamed += len(news.tokens)
            if len(news.tokens):
                job.task.listener.progressed(job, news)


def _keep_extras(
    jobs: "list[Job | None]", lines: NDArray[np.int64], drawn: Report, routed: dict[int, Any]
) -> None:
    owners = ((line, jobs[line]) for line in lines.tolist())
    wanting = [(line, job.task.extras, job.task) for line, job in owners if job and job.task.extras]
    for line, extras, task in wanting:
        if task.adapter is not None:
            extras.adapter_versions.append(task.adapter.version)
        extras.append(drawn, line)
        if line in routed:
            extras.append_experts(routed[line])
    if masked := {line: extras for line, extras, _ in wanting if extras.wants_mask}:
        for extras, run in zip(masked.values(), compact(drawn.kept[[*masked]]), strict=True):
            extras.append_mask(run)


def _step_failure(cause: Exception) -> EngineStateError:
    error = EngineStateError(f"a step failed with {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error
