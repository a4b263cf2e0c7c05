"""Where an engine's weights live and its sequences run, as the lifecycle sees it."""

import threading
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from rollout.engine.adapters import Adapter, Adapters, Joined
from rollout.engine.core import Core
from rollout.engine.execution.memory import KV_CACHE, WEIGHTS
from rollout.engine.execution.stored import StoredModel
from rollout.engine.fingerprint import fingerprint
from rollout.engine.loop import Loop
from rollout.engine.models.layers import Decoder
from rollout.engine.options import Options
from rollout.engine.parallel.group import TPGroup
from rollout.errors import EngineStateError
from rollout.weights.checksums import checksums
from rollout.weights.store import WeightStore
from rollout.weights.update import Update


class Executor(Protocol):
    """A `LocalExecutor`, or a pool's `Supervisor`.

    The calls from `sleep` to `checksums` come one at a time while the loop is frozen, and before
    its state records them.
    """

    loop: Loop[Any]
    adapters: Adapters
    model: Decoder
    store: WeightStore  # What an update writes.
    serves_from_store: bool  # If not, it goes on generating until the update is published.
    draft: StoredModel | None
    fingerprint: str
    max_model_len: int

    def start(self) -> None:
        """Nothing runs before it, and `close` may come at any point of it."""

    def exclusively(self) -> AbstractContextManager[None]:
        """Holds off the executor's own threads while weights, adapters or memory change."""

    def follow_state(self) -> None:
        """Returns once the devices run or stand still as the loop's state says."""

    def sync(self) -> None:
        """Returns once the loop knows all that the devices had done. Any thread may call it."""

    def sleep(self, level: int) -> None: ...

    def wake(self, tags: Collection[str]) -> None:
        """Wakes all of these, or raises and wakes none."""

    def publish(self, update: Update, in_flight: str) -> None:
        """Makes what was written to `store` the weights that serve."""

    def store_adapter(self, adapter: Adapter, factors: Joined | None, version: int) -> None:
        """Without factors, it unloads the adapter."""

    def store_draft(self, draft: StoredModel) -> None: ...

    def checksums(self) -> dict[str, str]: ...

    def owns(self, thread: threading.Thread) -> bool:
        """Whether `close` waits for this thread."""

    def close(self) -> None: ...


class LocalExecutor:
    """This process's device, and under tensor parallelism those of the other ranks."""

    serves_from_store = True

    def __init__(
        self, config: Any, options: Options, draft: StoredModel | None, tp_group: TPGroup
    ) -> None:
        self.fingerprint, self.adapters = fingerprint(options), Adapters(options.max_adapters)
        self.draft = draft
        self.loop = Loop(
            lambda: Core(config, options, draft, tp_group), on_cpu=options.device.type == "cpu"
        )

    def start(self) -> None:
        (loop := self.loop).start()
        worker = loop.batcher.worker
        self.model, self.store = worker.model, worker.store
        self.max_model_len = worker.limits.length
        worker.tp_group.when_broken(lambda: loop.post(id))  # Any command wakes the loop.

    def exclusively(self) -> AbstractContextManager[None]:
        return nullcontext()

    def follow_state(self) -> None:
        if not self.loop.state.may_launch:
            self.loop.call(Core.collect)

    def sync(self) -> None:
        """The loop itself collects the results."""

    def sleep(self, level: int) -> None:
        state = self.loop.state
        has_values = len(state.missing) < len(self.store.targets) and WEIGHTS not in state.asleep
        self.loop.call(lambda core: core.scheduler.invalidate_kv())
        self.loop.call(
            lambda core: core.worker.discard() if level == 2 else core.worker.offload(has_values)
        )

    def wake(self, tags: Collection[str]) -> None:
        if not self.loop.call(lambda core: core.worker.wake(tags)):
            raise EngineStateError(
                f"the GPU has too little free memory to wake {' and '.join(sorted(tags))}, so "
                "the engine sleeps on; free some and call wake() again"
            )

    def publish(self, update: Update, in_flight: str) -> None:
        keep_kv = in_flight == "keep_kv" and not self.loop.state.missing
        self.loop.call(lambda core: core.scheduler.invalidate_kv(keep_drawing=keep_kv))
        self.loop.call(lambda core: core.worker.note_new_weights())

    def store_adapter(self, adapter: Adapter, factors: Joined | None, version: int) -> None:
        def store(core: Core) -> None:
            for sequence in reversed(core.scheduler.running):
                if sequence.adapter is adapter:  # It is computed again on the new weights.
                    core.scheduler.preempt(sequence)
            core.worker.store_adapter(adapter.slot, factors, KV_CACHE not in self.loop.state.asleep)

        self.loop.call(store)

    def store_draft(self, draft: StoredModel) -> None:
        self.draft = draft
        self.loop.call(lambda core: core.store_draft(draft, KV_CACHE not in self.loop.state.asleep))

    def checksums(self) -> dict[str, str]:
        found = checksums(((e.name, e.load()) for e in self.store.entries()), self.store.dtype)
        self.store.wait_for_copies()
        return found

    def owns(self, thread: threading.Thread) -> bool:
        return thread is self.loop.commands.thread

    def close(self) -> None:
        self.loop.close()
