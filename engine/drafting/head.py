"""How many tokens a draft head guesses for a batch: as many as give the most tokens a second."""

import numpy as np
from numpy.typing import NDArray

from rollout.engine.drafting.cost import LEAST_GAIN, StepCost
from rollout.engine.execution.worker import Worker
from rollout.engine.scheduling.drafts import HEAD_DEPTH
from rollout.engine.scheduling.plan import Plan

_PRIOR_RATE, _PRIOR_TRIALS = 0.7, 16
_TRIALS_KEPT = 2000
_DECAY = 0.999  # Per step, so that a head that did badly is tried again now and then.


class DraftLengths:
    """A step costs its entries, its guesses, and a read of the KV that a row's drafts share. That
    last is what the steps that have run took beyond the other two."""

    def __init__(self, step: StepCost, guess: StepCost, most_entries: int) -> None:
        self._step, self._guess, self._most_entries = step, guess, most_entries
        self._tallies = np.zeros((2, HEAD_DEPTH))  # Hits and trials, by depth.
        self._seconds_per_key = 0.0

    @classmethod
    def of(cls, worker: Worker) -> "DraftLengths":
        """It times some steps, so the weights must be there and nothing staged."""
        policy = worker.policy
        timers = policy.time_step, policy.time_guess
        step, guess = (StepCost.measured(each, policy.timed_sizes) for each in timers)
        return cls(step, guess, worker.limits.entries)

    def forget(self) -> None:
        """The head has new weights."""
        self._tallies[:] = 0

    def width(self, plan: Plan) -> int:
        """A row's entries: one, and one for each draft."""
        rate, chances = _PRIOR_RATE, [1.0]
        for hits, trials in self._tallies.T.tolist():
            rate = (hits + _PRIOR_TRIALS * rate) / (trials + _PRIOR_TRIALS)
            chances.append(chances[-1] * rate)
        tokens = np.cumsum(chances)[: self._most_entries // len(plan.rows)]
        tokens[0] = LEAST_GAIN
        widths = 1 + np.arange(len(tokens))
        seconds = self._seconds(plan, widths) + self._seconds_per_key * plan.ends.sum()
        return int(widths[(tokens / seconds).argmax()])

    def note_time(self, plan: Plan, seconds: float) -> None:
        """Of a turn. One that resumes another has run straight after it."""
        self._tallies *= _DECAY**plan.steps
        if plan.resumes:
            rest = seconds / plan.steps - float(self._seconds(plan, np.array(plan.width)))
            self._seconds_per_key += (max(rest, 0) / plan.ends.sum() - self._seconds_per_key) / 8

    def note_runs(self, runs: NDArray[np.int64], width: int) -> None:
        """`runs` are the tokens that each row drew in each step."""
        reached = (runs.reshape(-1, 1) > np.arange(width)).sum(0)
        self._tallies[:, : width - 1] += reached[1:], reached[:-1]
        self._tallies *= _TRIALS_KEPT / max(self._tallies[1, 0], _TRIALS_KEPT)

    def _seconds(self, plan: Plan, widths: NDArray[np.int64]) -> NDArray[np.float64]:
        rows = len(plan.rows)
        return np.asarray(
            self._step.seconds(rows * widths) + (widths - 1) * self._guess.seconds(rows)
        )
