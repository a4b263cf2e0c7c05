"""The state machine. One thread calls it, and nothing else changes the engine's state."""

from collections.abc import Collection, Iterable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from rollout.engine.adapters import Adapter, Adapters, Joined
from rollout.engine.batcher import Batcher
from rollout.engine.execution.memory import KV_CACHE, TAGS, WEIGHTS
from rollout.engine.execution.runner import Runner
from rollout.engine.execution.stored import StoredModel
from rollout.engine.options import Options
from rollout.engine.parallel.team import Team
from rollout.engine.state import State
from rollout.engine.task import Job
from rollout.errors import EngineStateError, RequestError

_COUNTERS = (
    "steps", "prompt_tokens", "cached_tokens", "generated_tokens", "scored_tokens", "preemptions",
    "drafted_tokens", "accepted_tokens", "failed_transfers",
)  # fmt: skip


class Core:
    def __init__(
        self, config: Any, options: Options, draft: StoredModel | None, team: Team
    ) -> None:
        self.runner = Runner(config, options, draft, team)
        self.batcher = Batcher(self.runner)
        self.adapters = Adapters(options.max_adapters)
        self.state = State(missing=frozenset(self.runner.layout.targets))
        self._held: list[Job] = []  # Submitted during a pause, so a drain leaves them out.
        self._drained: Future[None] | None = None

    @property
    def has_work(self) -> bool:
        return self._may_launch or self.batcher.is_busy or self._drained is not None

    def step(self) -> None:
        if self._may_launch:
            self.batcher.step(self.state.version)
        else:
            self.batcher.collect()
            self._finish_drain()
        self.batcher.require_sound()

    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if (adapter := job.task.adapter) and not adapter.is_loaded:
                self.batcher.fail([job], RequestError(f"adapter {adapter.name!r} was unloaded"))
            elif self.state.paused:
                self._held.append(job)
            else:
                self.batcher.scheduler.add(job)

    def require_ready(self) -> None:
        if refusal := self.state.refusal():
            raise refusal

    def abort_all(self) -> None:
        self.batcher.collect()
        self.batcher.abort(self._unfinished())
        self._held.clear()

    def fail_all(self, error: BaseException) -> None:
        self.batcher.fail_all(error)
        self.batcher.fail(self._unfinished(), error)
        self._finish_drain()

    def pause(self, mode: str) -> "Future[None]":
        """The future is done when the device is idle."""
        idle: Future[None] = Future()
        if mode == "wait" and not self.batcher.scheduler.is_empty:
            if refusal := self.state.refusal(counting_pause=False):
                raise EngineStateError(f"the running requests cannot finish, as {refusal}")
            self._drained = idle
        else:
            self._finish_drain()
            self.batcher.collect()
            if mode == "abort":
                self.abort_all()
            idle.set_result(None)
        self.state = replace(self.state, paused=True)
        return idle

    def resume(self) -> None:
        self._finish_drain()
        self.state = replace(self.state, paused=False)
        held, self._held = self._held, []
        self.add(job for job in held if job.ending is None)

    def sleep(self, level: int) -> None:
        state = self.state
        if state.updating:
            raise EngineStateError("the engine cannot sleep from inside a weight update")
        self.batcher.collect()
        self.batcher.scheduler.invalidate_kv()
        if level == 2:
            self.runner.discard()
            state = replace(state, missing=frozenset(self.runner.layout.targets))
        else:
            has_values = len(state.missing) < len(self.runner.layout.targets)
            self.runner.offload(has_values and WEIGHTS not in state.asleep)
        self.state = replace(state, asleep=frozenset(TAGS))

    def wake(self, tags: Collection[str]) -> None:
        waking = self.state.asleep.intersection(tags)
        if not self.runner.wake(waking):
            raise EngineStateError(
                f"the GPU has too little free memory to wake {' and '.join(sorted(waking))}, so "
                "the engine sleeps on; free some and call wake() again"
            )
        self.state = replace(self.state, asleep=self.state.asleep - waking)

    def hold_weights(self) -> State:
        """Stops computing, so that another thread can use the weights until `release_weights`."""
        self.state.require_weights_awake()
        self.batcher.collect()
        self.state = replace(self.state, updating=True)
        return self.state

    def release_weights(self) -> None:
        self.state = replace(self.state, updating=False)

    def updated(self, version: int, missing: frozenset[str], *, keep_kv: bool) -> None:
        self.batcher.scheduler.invalidate_kv(keep_drawing=keep_kv)
        self.state = replace(self.state, version=version, missing=missing, broken_transfer=None)

    def update_failed(self, missing: frozenset[str], broken_transfer: str | None) -> None:
        """`missing` is empty if nothing was written. `broken_transfer` blames a sender."""
        if missing:
            self.updated(self.state.version, missing, keep_kv=False)
        if broken_transfer is None:
            return
        self.batcher.scheduler.counters["failed_transfers"] += 1
        if self.state.missing:
            # A caller that is blocked on tokens must not wait for a sender that may be gone.
            self.state = replace(self.state, broken_transfer=broken_transfer)
            refusal = self.state.refusal()
            assert refusal is not None
            self.batcher.fail([job for job in self._unfinished() if job.task.blocks], refusal)

    def load_adapter(self, name: str, joined: Joined, version: int | None) -> int:
        """Running requests on an adapter that is replaced are computed again."""
        adapter = self.adapters.place(name)
        self.batcher.collect()
        for job in reversed(self.batcher.scheduler.running):
            if job.task.adapter is adapter:
                self.batcher.scheduler.preempt(job)
        self._store(adapter, joined)
        self.adapters.loaded(adapter, version)
        return adapter.version

    def unload_adapter(self, adapter: Adapter) -> None:
        self.batcher.collect()
        if count := sum(job.task.adapter is adapter for job in self._unfinished()):
            raise EngineStateError(
                f"adapter {adapter.name!r} has {count} unfinished samples: wait, or abort them"
            )
        self._store(adapter, None)
        self.adapters.remove(adapter)

    def stats(self) -> dict[str, int]:
        scheduler, state, limits = self.batcher.scheduler, self.state, self.runner.limits
        running = len(scheduler.running)
        return {name: scheduler.counters[name] for name in _COUNTERS} | {
            "running": running,
            "waiting": len(self._unfinished()) - running,
            "kv_tokens": limits.pages * limits.page_size,
            "kv_tokens_used": scheduler.pages_in_use * limits.page_size,
            "version": state.version,
            "paused": state.paused,
            "asleep": bool(state.asleep),
            "missing_weights": len(state.missing),
        }

    def close(self) -> None:
        self.abort_all()
        self._finish_drain()
        self.runner.close()

    @property
    def _may_launch(self) -> bool:
        running = not self.state.paused or self._drained is not None
        return running and self.state.can_compute and not self.batcher.scheduler.is_empty

    def _store(self, adapter: Adapter, joined: Joined | None) -> None:
        self.runner.store_adapter(adapter.slot, joined, KV_CACHE not in self.state.asleep)

    def _finish_drain(self) -> None:
        if self._drained is not None:
            self._drained.set_result(None)
            self._drained = None

    def _unfinished(self) -> list[Job]:
        scheduler = self.batcher.scheduler
        held = (job for job in self._held if job.ending is None)
        return [*scheduler.running, *scheduler.waiting, *held]
