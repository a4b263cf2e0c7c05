"""Starts the replicas, makes calls on all of them, and replaces those that are lost."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from rollout.engine.loop import Loop
from rollout.errors import EngineStateError, ModelError, RolloutError, TransferError
from rollout.pool.broadcast import Broadcaster
from rollout.pool.core import PoolCore
from rollout.pool.handle import Handle, Process, ReplicaLostError
from rollout.pool.master import Master
from rollout.pool.messages import Blueprint, Piece, Profile

_log = logging.getLogger("rollout")
_FAREWELL_SECONDS = 10
_LONGEST_BACKOFF_SECONDS = 30


class Fleet:
    fingerprint: str
    max_model_len: int

    def __init__(
        self,
        spawn: Callable[[int], Process],
        timeout: float,
        loop: Loop,
        core: PoolCore,
        master: Master,
        broadcaster: Broadcaster,
    ) -> None:
        self._spawn, self._timeout = spawn, timeout
        self._loop, self._core, self._master, self._broadcaster = loop, core, master, broadcaster
        self._slots: dict[int, Handle] = {}
        self._keepers: list[threading.Thread] = []
        self._closing = threading.Event()
        self._steady = threading.Condition()
        self._building = 0

    def start(self, count: int, blueprint: Blueprint) -> None:
        try:
            replicas = [self._launch(slot) for slot in range(count)]
            opening = [
                each.ask("open", replace(blueprint, options=blueprint.options | {"memory": memory}))
                for each, memory in zip(replicas, _budgets(replicas, blueprint), strict=True)
            ]
            profiles = [each.result(answer) for each, answer in zip(replicas, opening, strict=True)]
        except ReplicaLostError as error:
            raise ModelError(f"a replica could not start: {error}") from error
        self.fingerprint = profiles[0].fingerprint
        self.max_model_len = min(each.max_model_len for each in profiles)
        for replica, profile in zip(replicas, profiles, strict=True):
            self._accept(replica, profile)
            self._enlist(replica)
        for slot, profile in enumerate(profiles):
            # The free memory will have changed, so a replacement is given the same sizes instead.
            sizes = {"kv_tokens": profile.kv_tokens, "max_model_len": self.max_model_len}
            arguments = slot, replace(blueprint, options=blueprint.options | sizes)
            keeper = threading.Thread(None, self._keep, "rollout-keeper", arguments, daemon=True)
            self._keepers.append(keeper)
            keeper.start()

    @contextmanager
    def steady(self, *, none_building: bool = False) -> Iterator[None]:
        """No replacement catches up while the body changes what it would catch up on."""
        with self._steady:
            self._steady.wait_for(lambda: not (none_building and self._building))
            try:
                yield
            finally:
                self._steady.notify_all()

    def ask(self, name: str, *arguments: object) -> list[Any]:
        """The answers of the replicas that live. A refusal is raised once all have answered."""
        asked = [(each, each.ask(name, *arguments)) for each in self._core.batcher.replicas]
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

    def broadcast(self, names: Collection[str] | None, version: int, in_flight: str) -> None:
        """A death leaves the others half written, so they get everything again."""
        while True:
            replicas = self._core.batcher.replicas
            try:
                self._broadcaster.send(replicas, self._master.tensors(names), version, in_flight)
                return
            except TransferError:
                if len(self.ask("report")) == len(replicas):
                    raise
                names = None

    def close(self) -> None:
        self._closing.set()
        serving = self._core.batcher.replicas
        for replica in set(self._slots.values()) - set(serving):
            replica.kill("the pool is closing")
        with self.steady():
            self._broadcaster.close()
            replicas = list(self._slots.values())
        wait([each.ask("close") for each in serving], _FAREWELL_SECONDS)
        for replica in replicas:
            replica.kill("the pool is closing")
        for replica in replicas:
            replica.join()
        for keeper in self._keepers:
            keeper.join()

    def _launch(self, slot: int) -> Handle:
        with self._steady:
            if self._closing.is_set():
                raise ReplicaLostError("the pool is closing")
            self._slots[slot] = Handle(self._spawn(slot), self._timeout, self._take, self._lose)
            return self._slots[slot]

    def _take(self, pieces: list[Piece]) -> None:
        self._loop.call(lambda _: self._core.batcher.take(pieces))

    def _lose(self, replica: Handle) -> None:
        with suppress(EngineStateError):  # The loop has ended.
            self._loop.call(lambda _: self._core.lose(replica, is_expected=self._closing.is_set()))

    def _accept(self, replica: Handle, profile: Profile) -> None:
        if profile.fingerprint != self.fingerprint:
            raise ModelError(
                f"the replicas would give different bits, as one is {self.fingerprint!r} and "
                f"another {profile.fingerprint!r}; keep them alike with a placement_group"
            )
        replica.profile = profile
        replica.call("report")

    def _enlist(self, replica: Handle) -> None:
        self._loop.call(lambda _: self._core.join(replica))

    def _keep(self, slot: int, blueprint: Blueprint) -> None:
        failures = 0
        while True:
            self._slots[slot].join()
            if self._closing.wait(min(2**failures - 1, _LONGEST_BACKOFF_SECONDS)):
                return
            try:
                self._replace(slot, blueprint)
                failures = 0
            except Exception as error:
                failures += 1
                self._give_up_on(self._slots[slot], str(error), is_again=failures > 1)

    def _replace(self, slot: int, blueprint: Blueprint) -> None:
        """It takes no memory on a GPU while the pool sleeps, as the trainer is using that."""
        replica, core, master = self._launch(slot), self._core, self._master
        replica.call("report")
        with self._steady:
            self._steady.wait_for(lambda: not core.state.asleep or self._closing.is_set())
            self._building += 1
        try:
            self._accept(replica, replica.call("open", blueprint))
            with self._steady:
                if not core.state.missing:  # Otherwise the update that ends that sends them all.
                    self._broadcaster.send([replica], master.tensors(), core.state.version)
                for name, adapter in master.adapters.by_name.items():
                    replica.call("load_adapter", name, master.factors[name], adapter.version)
                self._enlist(replica)
        finally:
            with self.steady():
                self._building -= 1

    def _give_up_on(self, replica: Handle, cause: str, *, is_again: bool) -> None:
        replica.kill(cause)
        if not self._closing.is_set():
            _log.warning("a new replica failed to start, and another will be tried: %s", cause)
            if is_again:
                self._loop.post(lambda _: self._core.strand(cause))


def split_memory(share: float, gpus: Sequence[tuple[str, int]]) -> list[float]:
    """From each replica's GPU and its free bytes. Those on one GPU must not race for the share."""
    sharing = Counter(gpu for gpu, _ in gpus)
    return [share if sharing[gpu] == 1 else int(share * free / sharing[gpu]) for gpu, free in gpus]


def _budgets(replicas: Sequence[Handle], blueprint: Blueprint) -> list[Any]:
    memory = blueprint.options["memory"]
    if blueprint.options["device"] == "cpu" or not (isinstance(memory, float) and 0 < memory <= 1):
        return [memory] * len(replicas)
    for _ in range(2):  # By the second round, each has paid for its CUDA context.
        asked = [(each, each.ask("survey")) for each in replicas]
        gpus = [each.result(answer) for each, answer in asked]
    return split_memory(memory, gpus)
