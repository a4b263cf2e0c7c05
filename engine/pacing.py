"""How often the host looks at a batch that the device runs by itself. No result depends on it."""

import time
from collections.abc import Iterator

from rollout.engine.scheduling.plan import Plan
from rollout.engine.sequence import Sequence

_QUEUED_SECONDS = 0.044  # Of steps. A pause, an abort or a new request may wait for them all.
_MOST_STEPS = 16
_STREAMING_SHARE = 0.1  # Of the time of the turn that the device is running.


class TurnPacer:
    """A turn is the steps that the host launches at once. It launches the next when a third of
    them are left, so a turn is at most three quarters of what is queued."""

    def __init__(self) -> None:
        self._step_seconds = _QUEUED_SECONDS
        self._undisturbed = 0  # Steps since the last with a prefill or a draft.
        self._last_finish = 0.0

    def steps(self) -> int:
        """Turns grow slowly, as one request or useful draft is often followed by another."""
        in_time = max(int(_QUEUED_SECONDS / self._step_seconds) * 3 // 4, 1)
        return min(in_time, 1 + self._undisturbed // 4, _MOST_STEPS)

    def seconds(self, plan: Plan) -> float:
        return plan.steps * self._step_seconds

    def launched(self, plan: Plan) -> None:
        is_plain = plan.resumes or (plan.only_decodes and not plan.has_drafts)
        self._undisturbed = self._undisturbed + plan.steps if is_plain else 0

    def finished(self, plan: Plan, launched_at: float) -> tuple[float, float]:
        """Returns when it began and ended. The estimate falls slowly, as a turn seems short if the
        one before was noticed late."""
        began, self._last_finish = max(launched_at, self._last_finish), time.monotonic()
        seconds = (self._last_finish - began) / plan.steps
        self._step_seconds = min(max(seconds, 0.8 * self._step_seconds), _QUEUED_SECONDS)
        return began, self._last_finish


class StreamPacer:
    """With many streams, each gets its tokens a few at a time, in rotation. They are served for a
    time, not by number, as a delta's cost depends on its reader, who shares the interpreter."""

    def __init__(self) -> None:
        self._next = 0

    def due(self, streamed: list[Sequence], turn_seconds: float) -> Iterator[Sequence]:
        until = time.monotonic() + _STREAMING_SHARE * turn_seconds
        for _ in streamed:
            self._next = (self._next + 1) % len(streamed)
            yield streamed[self._next]
            if time.monotonic() >= until:
                return
