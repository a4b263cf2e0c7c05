"""One turn of the engine: schedule its steps, launch them, and commit those of the turn before."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rollout.engine.drafting.head import DraftLengths
from rollout.engine.drafting.speculator import Speculator
from rollout.engine.execution.step_output import StepOutput
from rollout.engine.execution.stored import StoredModel
from rollout.engine.execution.worker import Worker
from rollout.engine.options import Options
from rollout.engine.pacing import StreamPacer, TurnPacer
from rollout.engine.parallel.group import TPGroup
from rollout.engine.recorder import Recorder
from rollout.engine.scheduling.plan import Plan
from rollout.engine.scheduling.scheduler import Scheduler
from rollout.engine.sequence import Ending, Sequence
from rollout.errors import EngineStateError


class _Turn(NamedTuple):
    output: StepOutput
    version: int  # Of the weights.
    launched_at: float


class Core:
    """The loop's `Batcher` on this process's device. Only the loop's thread calls it."""

    def __init__(
        self, config: Any, options: Options, draft: StoredModel | None, tp_group: TPGroup
    ) -> None:
        self.worker = Worker(config, options, draft, tp_group)
        self.scheduler = Scheduler(self.worker.limits)
        self._runner = self.worker.policy
        # One of these comes with the first step, if the engine speculates.
        self._speculator: Speculator | None = None
        self._lengths: DraftLengths | None = None
        self._pacer, self._streams = TurnPacer(), StreamPacer()
        is_shortened = self.worker.limits.length < self.worker.model.max_positions
        self.recorder = Recorder(
            has_device=options.device.type == "cuda",
            pool_limits_length=is_shortened and options.max_model_len is None,
        )
        self._in_flight: deque[_Turn] = deque()
        self._ended: deque[Sequence] = deque()  # Their listeners do not know yet.
        self._device_error: RuntimeError | None = None

    def step(self, version: int, *, may_launch: bool) -> None:
        """The host schedules and launches one turn while the device ends the one before."""
        began = time.monotonic()
        try:
            if not may_launch or (plan := self._schedule()) is None:
                self._commit(leave=0)
            else:
                now, output = time.monotonic(), self._launch(plan)
                self._in_flight.append(_Turn(output, version, now))
                self._pacer.launched(plan)
                if self._speculator is not None:
                    self._speculator.follow(plan)
                self._commit(leave=0 if plan.has_drafts else 1)
                self._wait(output.wait_until_nearly_done)  # So no command waits for much longer.
        except Exception as error:
            self._fail_step(error)
        self.recorder.stepped(time.monotonic() - began, self.scheduler.counters)
        # An engine outlives a step that fails, but neither its device nor one of its ranks.
        self.worker.tp_group.check()
        if self._device_error is not None:
            raise self._device_error

    def _schedule(self) -> Plan | None:
        if self.worker.limits.speculates and not (self._speculator or self._lengths):
            self._measure_costs()
        scheduler, speculator = self.scheduler, self._speculator
        if scheduler.turns.needs_results or (
            speculator and self._in_flight and speculator.is_worth_a_wait(scheduler)
        ):
            self._commit(leave=0)
        if scheduler.is_empty:
            return None
        if host_pool := self.worker.host_pool:
            scheduler.host.note_running(host_pool.running())
        if (plan := scheduler.plan()) is not None:
            plan = self._extended(plan)
        if host_pool and (batch := scheduler.take_transfers()):
            host_pool.transfer(batch)
        return plan

    def _extended(self, plan: Plan) -> Plan:
        """With drafts, more steps or both, as far as its rows allow."""
        if self._speculator and not self._in_flight:
            plan = self._speculator.extend(plan, self.scheduler)
        if plan.resumes:
            return self.scheduler.turns.lengthen(plan, self._pacer.steps())
        if plan.has_drafts or not self._runner.sampler.can_repeat(plan.rows):
            return plan
        width = self._lengths.width(plan) if self._lengths and plan.only_decodes else 1
        return self.scheduler.turns.lengthen(plan, self._pacer.steps(), width)

    def _measure_costs(self) -> None:
        if self._runner.head is None:
            self._speculator = Speculator.of(self.worker)
        else:
            self._lengths = DraftLengths.of(self.worker)

    def _launch(self, plan: Plan) -> StepOutput:
        runner, token_ids = self._runner, self.scheduler.token_ids
        if plan.width > 1:
            return runner.speculate(plan, token_ids)
        hidden = runner.forward(plan)
        if not plan.resumes and runner.sampler.needs_token_ids(plan.rows[plan.drawing]):
            self._commit(leave=0)  # The device has this step's layers to run meanwhile.
        return runner.sample(plan, hidden, token_ids)

    def _commit(self, leave: int) -> None:
        """Commits turns, oldest first, until at most so many unfinished ones are in flight."""
        scheduler, in_flight = self.scheduler, self._in_flight
        while in_flight and (len(in_flight) > leave or in_flight[0].output.is_ready()):
            self._wait(in_flight[0].output.wait)
            output, version, launched_at = in_flight.popleft()
            span = self._pacer.finished(plan := output.plan, launched_at)
            if self.recorder.trace is not None:
                self.recorder.trace.turn(plan, *span)
            self.worker.tp_group.check()  # A step that lost a rank ends with made-up values.
            if self._lengths is not None:
                self._lengths.note_time(plan, span[1] - span[0])
                if plan.width > 1:
                    self._lengths.note_runs(runs := output.keep_accepted(), plan.width)
                    plan = output.plan = scheduler.turns.settle(plan, runs)
            if output.drawn is not None:
                tokens, logprobs = output.drawn.tokens_and_logprobs()
                sequences = scheduler.sequences_of(plan, plan.drawing) if output.has_extras else []
                kept, ended = scheduler.commit_draws(plan, tokens, logprobs, version)
                self._ended += ended
                output.append_extras(sequences, kept)
                if self._runner.head is not None:
                    self._runner.head.vocabulary.count(tokens[kept])
                if self._speculator is not None and len(kept):
                    self._speculator.learn(plan, kept, logprobs, scheduler)
            for run, logprobs, extras in output.scored():
                self._ended += scheduler.commit_scores(plan, run, logprobs, extras, version)
            while self._ended:
                self.recorder.ended(self._ended[0])
                self._ended[0].listener.ended(self._ended[0])
                self._ended.popleft()
            streamed = self._streamed()
            if not plan.only_decodes:  # A first token goes out at once.
                self._flush(sequence for sequence in streamed if not sequence.output)
            running = in_flight[0].output.plan if in_flight else plan
            self._flush(self._streams.due(streamed, self._pacer.seconds(running)))

    def _wait(self, wait: Callable[[], None]) -> None:
        began = time.monotonic()
        wait()
        self.recorder.waited(time.monotonic() - began)

    def _streamed(self) -> list[Sequence]:
        return [sequence for sequence in self.scheduler.running if sequence.is_streamed]

    def _flush(self, streamed: Iterable[Sequence]) -> None:
        for sequence in streamed:
            if self.scheduler.flush(sequence):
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
        """Waits for every turn in flight, and commits it."""
        try:
            self._commit(leave=0)
            self._flush(self._streamed())
        except Exception as error:
            self._fail_step(error)

    def abort(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if sequence.ending is None:
                self.scheduler.end(sequence, Ending("abort"))
                self.recorder.ended(sequence)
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

    def store_draft(self, draft: StoredModel, is_awake: bool) -> None:
        self.worker.store_draft(draft, is_awake)
        if self._lengths is not None:
            self._lengths.forget()

    def stats(self) -> dict[str, int]:
        return self.scheduler.stats() | self.recorder.stats()

    def close(self) -> None:
        self.collect()
        self.worker.close()

    def _fail_step(self, cause: Exception) -> None:
        error = EngineStateError(f"a step failed with {type(cause).__name__}: {cause}")
        error.__cause__ = cause
        self.fail_all(error)
