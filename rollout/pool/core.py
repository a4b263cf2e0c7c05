"""The pool's state machine. It takes the place of an engine's `Core` on a `Loop`'s thread, so
that requests and blocking calls are the engine's own."""

import logging
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from rollout.engine.adapters import Adapter
from rollout.engine.state import State
from rollout.engine.task import Job
from rollout.errors import EngineStateError, RequestError
from rollout.pool.dispatcher import Dispatcher
from rollout.pool.handle import Handle

_log = logging.getLogger("rollout")
_GAUGES = ("running", "kv_tokens", "kv_tokens_used")


class PoolCore:
    has_work = False  # Whatever a replica does comes as a command.

    def __init__(self, batcher: Dispatcher, state: State) -> None:
        self.batcher, self.state = batcher, state
        self._held: list[Job] = []  # Submitted during a pause, so a drain leaves them out.
        self._drained: Future[None] | None = None
        self._counters = Counter(lost_replicas=0)  # With those of the replicas that are lost.

    @property
    def may_launch(self) -> bool:
        return (not self.state.paused or self._drained is not None) and self.state.can_compute

    def step(self) -> None:
        if not self.batcher.tickets:
            self._finish_drain()
        if self.may_launch:
            self.batcher.dispatch()

    def add(self, jobs: Iterable[Job]) -> None:
        accepted = []
        for job in jobs:
            if (adapter := job.task.adapter) and not adapter.is_loaded:
                self.batcher.fail([job], RequestError(f"adapter {adapter.name!r} was unloaded"))
            else:
                accepted.append(job)
        (self._held.extend if self.state.paused else self.batcher.add)(accepted)

    def change(self, **changes: Any) -> None:
        self.state = replace(self.state, **changes)
        if "paused" in changes:
            self._finish_drain()
        if not self.state.paused:
            held, self._held = self._held, []
            self.add(job for job in held if job.ending is None)
        if changes.keys() & {"asleep", "version"}:
            self.batcher.router.forget()

    def drain(self) -> "Future[None]":
        """Pauses. The future is done when the requests so far are."""
        if self.batcher.tickets and (refusal := self.state.refusal(counting_pause=False)):
            raise EngineStateError(f"the running requests cannot finish, as {refusal}")
        self.change(paused=True)
        self._drained = Future()
        return self._drained

    def abort_all(self) -> None:
        self.batcher.abort(self._unfinished())
        self._held.clear()

    def fail_all(self, error: Exception) -> None:
        self.batcher.fail(self._unfinished(), error)
        self._finish_drain()

    def transfer_broke(self, cause: str) -> None:
        """A caller that is blocked on tokens must not wait for weights that may never come."""
        self._counters["failed_transfers"] += 1
        if self.state.missing:
            self.change(broken_transfer=cause)
            refusal = self.state.refusal()
            assert refusal is not None
            self.batcher.fail([job for job in self._unfinished() if job.task.blocks], refusal)

    def require_unused(self, adapter: Adapter) -> None:
        if count := sum(job.task.adapter is adapter for job in self._unfinished()):
            raise EngineStateError(
                f"adapter {adapter.name!r} has {count} unfinished samples: wait, or abort them"
            )

    def join(self, replica: Handle) -> None:
        if replica.loss is None:
            self.batcher.join(replica)

    def lose(self, replica: Handle, *, is_expected: bool) -> None:
        if replica in self.batcher.replicas:
            if not is_expected:
                _log.warning("a replica is lost, and will be replaced: %s", replica.loss)
            counters = {name: n for name, n in replica.stats.items() if name not in _GAUGES}
            self._counters.update(counters, lost_replicas=1)
            self.batcher.lose(replica, was_running=self.may_launch and not is_expected)

    def strand(self, cause: str) -> None:
        """A replacement has failed. With no replica left, nobody should wait for the next try."""
        if not self.batcher.replicas:
            error = EngineStateError(f"no replica is left, and a new one failed to start: {cause}")
            self.batcher.fail(list(self.batcher.tickets), error)

    def stats(self) -> dict[str, int]:
        totals, state = Counter(dict.fromkeys(_GAUGES, 0)), self.state
        for each in (self._counters, *(replica.stats for replica in self.batcher.replicas)):
            totals.update(each)
        return dict(totals) | {
            "waiting": max(0, len(self._unfinished()) - totals["running"]),
            "version": state.version,
            "paused": state.paused,
            "asleep": bool(state.asleep),
            "missing_weights": len(state.missing),
            "replicas": len(self.batcher.replicas),
        }

    def require_ready(self) -> None:
        if refusal := self.state.refusal():
            raise refusal

    def close(self) -> None:
        for replica in self.batcher.replicas:
            self.lose(replica, is_expected=True)
        self.abort_all()
        self._finish_drain()

    def _finish_drain(self) -> None:
        if self._drained is not None:
            self._drained.set_result(None)
            self._drained = None

    def _unfinished(self) -> list[Job]:
        return [*self.batcher.tickets, *(job for job in self._held if job.ending is None)]
