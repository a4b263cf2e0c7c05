"""Where a run's time goes: totals for `stats()`, warnings, and a trace."""

import logging
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from rollout.engine.scheduling.endings import AT_LENGTH
from rollout.engine.scheduling.plan import Plan
from rollout.engine.sequence import Sequence

_log = logging.getLogger("rollout")
_TIMES = ("queued", "first_token", "request", "step", "device_wait")
_JUDGED_SECONDS = 10.0
_MOST_EVENTS = 1_000_000


class Trace:
    """Events in Chrome's trace format, which Perfetto opens."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] = []
        self._requests = 0

    def turn(self, plan: Plan, began: float, ended: float) -> None:
        prefilled = int(plan.counts[plan.counts > 1].sum())
        sizes = {"steps": plan.steps, "rows": len(plan.rows), "prefill_tokens": prefilled}
        name = "prefill" if prefilled else "decode"
        self._add(name, "X", began, dur=(ended - began) * 1e6, args=sizes)

    def request(self, sequence: Sequence) -> None:
        clock, self._requests = sequence.clock, self._requests + 1
        facts = {
            "prompt_tokens": len(sequence.prompt),
            "cached_tokens": sequence.cached_tokens,
            "output_tokens": len(sequence.output),
            "preemptions": clock.preemptions,
            "finish_reason": sequence.ending and sequence.ending.reason,
        }
        moments = clock.moments()
        track = {"cat": "request", "id": self._requests}
        self._add("request", "b", moments[0], args=facts, **track)
        for nth, phase in enumerate(("queued", "prefill", "decode")):
            self._add(phase, "b", moments[nth], **track)
            self._add(phase, "e", moments[nth + 1], **track)
        self._add("request", "e", moments[-1], **track)

    def _add(self, name: str, phase: str, moment: float, **more: Any) -> None:
        if len(self.events) < _MOST_EVENTS:
            self.events.append({"name": name, "ph": phase, "ts": moment * 1e6, "pid": 0, "tid": 0})
            self.events[-1] |= more


class Recorder:
    def __init__(self, *, has_device: bool = False, pool_limits_length: bool = False) -> None:
        """`pool_limits_length`: the user set no `max_model_len`, and the model allows a longer."""
        self.trace: Trace | None = None
        self._has_device, self._pool_limits_length = has_device, pool_limits_length
        self._finished = 0
        self._seconds = dict.fromkeys(_TIMES, 0.0)
        self._judged = self._seconds.copy()
        self._judged_counters: Counter[str] = Counter()
        self._warned: set[str] = set()

    def stats(self) -> dict[str, int]:
        times = {f"{name}_ms": round(seconds * 1e3) for name, seconds in self._seconds.items()}
        return {"finished": self._finished, **times}

    def ended(self, sequence: Sequence) -> None:
        sequence.clock.ended = time.monotonic()
        submitted, *later = sequence.clock.moments()
        for name, moment in zip(_TIMES, later, strict=False):
            self._seconds[name] += moment - submitted
        self._finished += 1
        if self.trace is not None:
            self.trace.request(sequence)
        if self._pool_limits_length and _was_cut_short(sequence):
            self._warn_once(
                "a sample was cut short at %s tokens with its prompt, as the KV pool holds no "
                "more. Raise kv_tokens if it is set and memory if not, or set max_model_len if "
                "that limit is meant",
                len(sequence.prompt) + sequence.max_tokens,
            )

    def waited(self, seconds: float) -> None:
        """The host did, for the device."""
        self._seconds["device_wait"] += seconds

    def stepped(self, seconds: float, counters: Mapping[str, int]) -> None:
        """The host has spent so long on a turn, its waits included."""
        self._seconds["step"] += seconds
        if self._seconds["step"] >= self._judged["step"] + _JUDGED_SECONDS:
            self._judge(Counter(counters))

    def _judge(self, counters: Counter[str]) -> None:
        """Of the time since the last call."""
        new = counters - self._judged_counters
        computed = new["prompt_tokens"] - new["cached_tokens"] + new["generated_tokens"]
        stepping, waiting = (self._seconds[n] - self._judged[n] for n in ("step", "device_wait"))
        if 2 * new["recomputed_tokens"] > max(computed, 0):
            self._warn_once(
                "the KV pool is thrashing: %s tokens were computed again in %.0f s, as their pages "
                "or snapshots had gone to others. Raise kv_tokens if it is set and memory if not; "
                "failing that, raise host_kv or run fewer requests or episodes at once. With "
                "recurrent layers, also keep max_running above the number of episodes",
                new["recomputed_tokens"],
                stepping,
            )
        if self._has_device and waiting < 0.05 * stepping:
            self._warn_once(
                "the host sets the pace: it waited for the GPU for only %.2f s in %.0f s. Keep "
                "cuda_graphs on, and look for grammars, thinking budgets, logprob_token_ids, "
                "drafts and busy Python threads, or run more requests at once",
                waiting,
                stepping,
            )
        self._judged, self._judged_counters = self._seconds.copy(), counters

    def _warn_once(self, message: str, *figures: float) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _log.warning(message, *figures)


def _was_cut_short(sequence: Sequence) -> bool:
    """By `max_model_len`, before a stop or its own `max_tokens`."""
    return (
        sequence.completion is None
        and sequence.ending == AT_LENGTH
        and sequence.max_tokens != sequence.params.max_tokens
    )
