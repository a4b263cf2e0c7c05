"""Starts the replicas, makes calls on all of them, and replaces those that are lost."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from rollout.engine.adapters import Adapter, Adapters, Joined
from rollout.engine.execution.memory import TAGS
from rollout.engine.execution.stored import StoredModel
from rollout.engine.loop import Loop
from rollout.errors import EngineStateError, ModelError, RolloutError, TransferError
from rollout.pool.broadcast import Broadcaster
from rollout.pool.dispatcher import Dispatcher
from rollout.pool.handle import Process, ReplicaHandle, ReplicaLostError
from rollout.pool.host_weights import HostWeights
from rollout.pool.messages import EngineSpec, Piece, ReplicaInfo
from rollout.pool.options import PoolOptions
from rollout.weights.update import Update

_log = logging.getLogger("rollout")
_SHUTDOWN_SECONDS = 10
_LONGEST_BACKOFF_SECONDS = 30


class Supervisor:
    """The pool's `Executor`."""

    serves_from_store = False
    fingerprint: str
    max_model_len: int

    def __init__(
        self,
        spawn: Callable[[int], Process],
        options: PoolOptions,
        spec: EngineSpec,
        loop: Loop[Dispatcher],
        weights: HostWeights,
        broadcaster: Broadcaster,
        resources: ExitStack,
    ) -> None:
        self._spawn, self._options, self._spec = spawn, options, spec
        self._resources, self.adapters = resources, Adapters(options.engine["max_adapters"])
        self.loop, self._weights, self._broadcaster = loop, weights, broadcaster
        self.store, self.model = weights.store, weights.model
        drafter = spec.options["speculation"]
        self.draft = drafter if isinstance(drafter, StoredModel) else None
        self._slots: dict[int, ReplicaHandle] = {}
        self._monitors: list[threading.Thread] = []
        self._closing = threading.Event()
        self._steady = threading.Condition()
        self._building = 0

    def start(self) -> None:
        self.loop.start()
        count, spec = self._options.replicas, self._spec
        try:
            replicas = [self._launch(slot) for slot in range(count)]
            opening = [
                each.ask("open", replace(spec, options=spec.options | {"memory": memory}))
                for each, memory in zip(replicas, _budgets(replicas, spec), strict=True)
            ]
            infos = [each.result(answer) for each, answer in zip(replicas, opening, strict=True)]
        except ReplicaLostError as error:
            raise ModelError(f"a replica could not start: {error}") from error
        self.fingerprint = infos[0].fingerprint
        self.max_model_len = min(each.max_model_len for each in infos)
        for replica, info in zip(replicas, infos, strict=True):
            self._accept(replica, info)
            self._register(replica)
        for slot, info in enumerate(infos):
            # The free memory will have changed, so a replacement is given the same sizes instead.
            sizes = {"kv_tokens": info.kv_tokens, "max_model_len": self.max_model_len}
            arguments = slot, replace(spec, options=spec.options | sizes)
            thread = threading.Thread(
                None, self._monitor, "rollout-monitor", arguments, daemon=True
            )
            self._monitors.append(thread)
            thread.start()

    @contextmanager
    def exclusively(self) -> Iterator[None]:
        """No replacement catches up while the body changes what it would catch up on."""
        with self._steady:
            try:
                yield
            finally:
                self._steady.notify_all()

    def follow_state(self) -> None:
        self._ask(*(("call", "resume") if self.loop.state.may_launch else ("freeze",)))

    def sync(self) -> None:
        self._ask("report")  # The answers come after all that the replicas said before.

    def sleep(self, level: int) -> None:
        self._steady.wait_for(lambda: not self._building)
        self._ask("call", "sleep", level)
        self.loop.call(lambda dispatcher: dispatcher.router.forget())

    def wake(self, tags: Collection[str]) -> None:
        try:
            self._ask("call", "wake", *tags)
        except EngineStateError:  # One has no room, so the others give theirs back.
            self._ask("call", "sleep", 1)
            for tag in set(TAGS) - self.loop.state.asleep:
                self._ask("call", "wake", tag)
            raise

    def publish(self, update: Update, in_flight: str) -> None:
        """Replicas are only ever sent a whole set of weights, or a change to the one they have."""
        self.loop.call(lambda dispatcher: dispatcher.router.forget())
        if not (missing := self.loop.state.missing):
            self._broadcast(update.complete_targets, update.version, in_flight)
        elif missing <= update.complete_targets:
            self._broadcast(None, update.version, "recompute")

    def store_adapter(self, adapter: Adapter, factors: Joined | None, version: int) -> None:
        if factors is None:
            self._ask("call", "unload_adapter", adapter.name)
        else:
            self._ask("load_adapter", adapter.name, factors, version)

    def store_draft(self, draft: StoredModel) -> None:
        self.draft = draft
        self._ask("store_draft", draft)

    def checksums(self) -> dict[str, str]:
        found = self._ask("call", "checksums")
        if any(each != found[0] for each in found):
            raise EngineStateError("the replicas' weights differ: call update_weights()")
        return found[0] if found else self._weights.checksums()

    def owns(self, thread: threading.Thread) -> bool:
        readers = [each.reader for each in list(self._slots.values())]
        return thread in (self.loop.commands.thread, *self._monitors, *readers)

    def _ask(self, name: str, *arguments: object) -> list[Any]:
        """The answers of the replicas that live. A refusal is raised once all have answered."""
        asked = self.loop.call(
            lambda batcher: [(r, r.ask(name, *arguments)) for r in batcher.replicas]
        )
        answers, refusal = [], None
        for replica, answer in asked:
            try:
                with suppress(ReplicaLostError):
                    answers.append(replica.result(answer))
            except RolloutError as error:
                refusal = error
        if refusal is not None:
            raise refusal
        return answers

    def _broadcast(self, names: Collection[str] | None, version: int, in_flight: str) -> None:
        """A death leaves the others half written, so they get everything again."""
        while True:
            replicas = self.loop.batcher.replicas
            try:
                self._broadcaster.send(replicas, self._weights.tensors(names), version, in_flight)
                return
            except TransferError:
                if len(self._ask("report")) == len(replicas):
                    raise
                names = None

    def close(self) -> None:
        self._closing.set()
        serving = self.loop.batcher.replicas if self._slots else ()
        for replica in set(self._slots.values()) - set(serving):
            replica.kill("the pool is closing")
        with self.exclusively():
            self._broadcaster.close()
            replicas = list(self._slots.values())
        wait([each.ask("close") for each in serving], _SHUTDOWN_SECONDS)
        for replica in replicas:
            replica.kill("the pool is closing")
        for replica in replicas:
            replica.join()
        for monitor in self._monitors:
            monitor.join()
        self._resources.close()

    def _launch(self, slot: int) -> ReplicaHandle:
        with self._steady:
            if self._closing.is_set():
                raise ReplicaLostError("the pool is closing")
            self._slots[slot] = ReplicaHandle(
                self._spawn(slot), self._options.timeout, self._take, self._lose
            )
            return self._slots[slot]

    def _take(self, pieces: list[Piece]) -> None:
        self.loop.call(lambda dispatcher: dispatcher.take(pieces))

    def _lose(self, replica: ReplicaHandle) -> None:
        def lose(dispatcher: Dispatcher) -> None:
            if replica in dispatcher.replicas:
                if is_unexpected := not self._closing.is_set():
                    _log.warning("a replica is lost, and will be replaced: %s", replica.loss)
                dispatcher.lose(replica, was_running=is_unexpected and self.loop.state.may_launch)

        with suppress(EngineStateError):  # The loop has ended.
            self.loop.call(lose)

    def _accept(self, replica: ReplicaHandle, info: ReplicaInfo) -> None:
        if info.fingerprint != self.fingerprint:
            raise ModelError(
                f"the replicas would give different bits, as one is {self.fingerprint!r} and "
                f"another {info.fingerprint!r}; keep them alike with a placement_group"
            )
        replica.info = info
        replica.call("report")

    def _register(self, replica: ReplicaHandle) -> None:
        self.loop.call(lambda dispatcher: None if replica.loss else dispatcher.join(replica))

    def _monitor(self, slot: int, spec: EngineSpec) -> None:
        failures = 0
        while True:
            self._slots[slot].join()
            if self._closing.wait(min(2**failures - 1, _LONGEST_BACKOFF_SECONDS)):
                return
            try:
                self._replace(slot, spec)
                failures = 0
            except Exception as error:
                failures += 1
                self._give_up_on(self._slots[slot], str(error), is_again=failures > 1)

    def _replace(self, slot: int, spec: EngineSpec) -> None:
        """It takes no memory on a GPU while the pool sleeps, as the trainer is using that."""
        replica, loop = self._launch(slot), self.loop
        replica.call("report")
        with self._steady:
            self._steady.wait_for(lambda: not loop.state.asleep or self._closing.is_set())
            self._building += 1
        try:
            self._accept(replica, replica.call("open", spec))
            with self._steady:
                if not loop.state.missing:  # Otherwise the update that ends that sends them all.
                    self._broadcaster.send([replica], self._weights.tensors(), loop.state.version)
                for name, adapter in self.adapters.by_name.items():
                    replica.call("load_adapter", name, adapter.factors, adapter.version)
                if self.draft and self.draft is not spec.options["speculation"]:
                    replica.call("store_draft", self.draft)
                self._register(replica)
        finally:
            with self.exclusively():
                self._building -= 1

    def _give_up_on(self, replica: ReplicaHandle, cause: str, *, is_again: bool) -> None:
        replica.kill(cause)
        if not self._closing.is_set():
            _log.warning("a new replica failed to start, and another will be tried: %s", cause)
            error = EngineStateError(f"no replica is left, and a new one failed to start: {cause}")
            if is_again:  # With no replica left, nobody should wait for the next try.
                self.loop.post(
                    lambda batcher: None if batcher.replicas else batcher.fail_all(error)
                )


def split_memory(share: float, gpus: Sequence[tuple[str, int]]) -> list[float]:
    """From each replica's GPU and its free bytes. Those on one GPU must not race for the share."""
    sharing = Counter(gpu for gpu, _ in gpus)
    return [share if sharing[gpu] == 1 else int(share * free / sharing[gpu]) for gpu, free in gpus]


def _budgets(replicas: Sequence[ReplicaHandle], spec: EngineSpec) -> list[Any]:
    memory = spec.options["memory"]
    if spec.options["device"] == "cpu" or not (isinstance(memory, float) and 0 < memory <= 1):
        return [memory] * len(replicas)
    for _ in range(2):  # By the second round, each has paid for its CUDA context.
        asked = [(each, each.ask("gpu_memory")) for each in replicas]
        gpus = [each.result(answer) for each, answer in asked]
    return split_memory(memory, gpus)
