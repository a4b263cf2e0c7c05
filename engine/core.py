"""One step of the engine: schedule it, launch it, and commit the results of the step before."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from rollout.engine.drafting.speculator import Speculator
from rollout.engine.execution.step_output import StepOutput
from rollout.engine.execution.stored import StoredModel
from rollout.engine.execution.worker import Worker
from rollout.engine.options import Options
from rollout.engine.parallel.group import TPGroup
from rollout.engine.scheduling.plan import Plan
from rollout.engine.scheduling.scheduler import Scheduler
from rollout.engine.sequence import Ending, Sequence
from rollout.errors import EngineStateError


class Core:
    """The loop's `Batcher` on this process's device. Only the loop's thread calls it."""

    def __init__(
        self, config: Any, options: Options, draft: StoredModel | None, tp_group: TPGroup
    ) -> None:
        self.worker = Worker(config, options, draft, tp_group)
        self.scheduler = Scheduler(self.worker.limits)
        self._runner, self._speculator = self.worker.policy, Speculator.of(self.worker)
        self._in_flight: deque[tuple[StepOutput, int]] = deque()  # With the weights' version.
        self._ended: deque[Sequence] = (
            deque()
        )  # They have left the scheduler, and nobody knows yet.
        self._device_error: RuntimeError | None = None

    def step(self, version: int, *, may_launch: bool) -> None:
        """The host schedules and launches one step while the device runs the one before."""
        try:
            if not may_launch or (plan := self._schedule()) is None:
                self._commit(leave=0)
            else:
                hidden = self._runner.forward(plan)
                if self._runner.sampler.needs_token_ids(plan.rows[plan.drawing]):
                    self._commit(leave=0)  # The device has this step's layers to run meanwhile.
                output = self._runner.sample(plan, hidden, self.scheduler.token_ids)
                self._in_flight.append((output, version))
                if self._speculator is not None:
                    self._speculator.follow(plan, hidden)
                self._commit(leave=0 if plan.has_drafts else 1)
        except Exception as error:
            self._fail_step(error)
        # An engine outlives a step that fails, but neither its device nor one of its ranks.
        self.worker.tp_group.check()
        if self._device_error is not None:
            raise self._device_error

    def _schedule(self) -> Plan | None:
        if self.scheduler.is_empty:
            return None
        if (speculator := self._speculator) is None:
            return self.scheduler.plan()
        if self._in_flight and speculator.is_worth_a_wait(self.scheduler):
            self._commit(leave=0)
        plan = self.scheduler.plan()
        return plan if plan is None or self._in_flight else speculator.extend(plan, self.scheduler)

    def _commit(self, leave: int) -> None:
        """Commits steps, oldest first, until at most so many unfinished ones are in flight."""
        scheduler, in_flight = self.scheduler, self._in_flight
        while in_flight and (len(in_flight) > leave or in_flight[0][0].is_ready()):
            in_flight[0][0].wait()
            output, version = in_flight.popleft()
            self.worker.tp_group.check()  # A step that lost a rank ends with made-up values.
            if (drawn := output.drawn()) is not None:
                plan, (tokens, logprobs) = output.plan, drawn
                sequences = scheduler.sequences_of(plan, plan.drawing) if output.has_extras else []
                kept, ended = scheduler.commit_draws(plan, tokens, logprobs, version)
                self._ended += ended
                output.append_extras(sequences, kept)
                if self._speculator is not None and len(kept):
                    self._speculator.learn(plan, kept, logprobs, scheduler)
            for run, logprobs, extras in output.scored():
                self._ended += scheduler.commit_scores(output.plan, run, logprobs, extras, version)
            while self._ended:
                self._ended[0].listener.ended(self._ended[0])
                self._ended.popleft()
            for sequence in scheduler.running:
                if sequence.is_streamed and scheduler.flush(sequence):
                    sequence.listener.progressed(sequence)

    @property
    def is_empty(self) -> bool:
        return self.scheduler.is_empty

    def has_work(self, *, may_launch: bool) -> bool:
        return bool(self._in_flight) or (may_launch and not self.is_empty)

    def unfinished(self) -> list[Sequence]:
        return [*self.scheduler.running, *self.scheduler.waiting]

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self.scheduler.add(sequence)

    def stream(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if sequence.ending is None and not sequence.is_streamed:
                sequence.is_streamed = True
                self.scheduler.flush(sequence)
                sequence.listener.progressed(sequence)

    def collect(self) -> None:
        """Waits for every step in flight, and commits it."""
        try:
            self._commit(leave=0)
        except Exception as error:
            self._fail_step(error)

    def abort(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if sequence.ending is None:
                self.scheduler.end(sequence, Ending("abort"))
                sequence.listener.ended(sequence)

    def fail(self, sequences: Iterable[Sequence], error: BaseException) -> None:
        for sequence in sequences:
            self.scheduler.end(sequence, Ending("error", error=str(error)))
            sequence.listener.failed(sequence, error)

    def fail_all(self, error: BaseException) -> None:
        """Pages may have been published but never written, so the scheduler starts afresh."""
        try:
            self.worker.synchronize()  # Results may still be on their way.
        except RuntimeError as device_error:
            self._device_error = device_error
        sequences = [*self._ended, *self.unfinished()]
        self.scheduler = Scheduler(self.scheduler.limits, self.scheduler.counters)
        self._in_flight.clear()
        self._ended.clear()
        for sequence in sequences:
            sequence.row = None
        self.fail(sequences, error)

    def stats(self) -> dict[str, int]:
        return self.scheduler.stats()

    def close(self) -> None:
        self.collect()
        self.worker.close()

    def _fail_step(self, cause: Exception) -> None:
        error = EngineStateError(f"a step failed with {type(cause).__name__}: {cause}")
        error.__cause__ = cause
        self.fail_all(error)
