"""The calls that change a pool's state, made safe for any thread and taken one at a time."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from rollout.engine import arguments
from rollout.engine.adapters import join
from rollout.engine.execution.memory import TAGS
from rollout.engine.loop import Loop
from rollout.errors import EngineStateError
from rollout.pool.core import PoolCore
from rollout.pool.fleet import Fleet
from rollout.pool.master import Master
from rollout.weights.checksums import checksums
from rollout.weights.lora import read_lora
from rollout.weights.remote.receiver import Receiver
from rollout.weights.sources import Entries, join_gathers
from rollout.weights.update import Update, UpdateOptions


class PoolControl:
    """It has the calls of an engine's `Control`. Each ends by `_change`, which leaves the replicas
    running if the pool's state allows it, and frozen if not."""

    def __init__(
        self,
        loop: Loop,
        core: PoolCore,
        fleet: Fleet,
        master: Master,
        max_adapter_rank: int,
        resources: ExitStack,
    ) -> None:
        self._loop, self._core, self.fleet, self._master = loop, core, fleet, master
        self.layout, self.outline, self.adapters = master.layout, master.outline, master.adapters
        self._max_adapter_rank, self._resources = max_adapter_rank, resources
        self._turn = threading.RLock()
        self._is_updating = False
        self._receivers: list[Receiver] = []

    @property
    def version(self) -> int:
        return self._core.state.version

    def abort(self) -> None:
        self._loop.call(lambda _: self._core.abort_all())
        self.fleet.ask("report")  # The answers come after the jobs' last pieces.

    def stats(self) -> dict[str, int]:
        self._loop.require_other_thread()
        self.fleet.ask("report")
        return self._loop.call(lambda _: self._core.stats())

    def pause(self, mode: str) -> None:
        arguments.check_pause_mode(mode)
        with self._my_turn():
            drained = self._loop.call(lambda _: self._core.drain()) if mode == "wait" else None
            try:
                if drained is not None:
                    self._change()
                    drained.result()
            finally:
                self._change(paused=True)
            if mode == "abort":
                self.abort()

    def resume(self) -> None:
        with self._my_turn():
            self._change(paused=False)

    def sleep(self, level: int) -> None:
        arguments.check_sleep_level(level)
        with self._my_turn(), self.fleet.steady(none_building=True):
            missing = self.layout.targets if level == 2 else self._core.state.missing
            self._change(asleep=frozenset(TAGS), missing=frozenset(missing))
            self.fleet.ask("call", "sleep", level)

    def wake(self, *tags: str) -> None:
        wanted = arguments.tags_to_wake(tags)
        with self._my_turn(), self.fleet.steady():
            asleep = self._core.state.asleep
            try:
                self.fleet.ask("call", "wake", *wanted)
            except EngineStateError:  # One has no room, so the others give theirs back.
                self.fleet.ask("call", "sleep", 1)
                for tag in set(TAGS) - asleep:
                    self.fleet.ask("call", "wake", tag)
                raise
            self._change(asleep=asleep.difference(wanted))

    def update(self, entries: Entries, options: UpdateOptions) -> int:
        """Gathers each sharded tensor once, whatever happens, as the other ranks' senders do."""
        unread = iter(entries)
        try:
            Update(self.layout, options).check_source(entries, may_gather=False)
            with self.updating(options) as update:
                update.write_source(unread)
        except Exception:
            with suppress(Exception):
                join_gathers(unread)
            raise
        return update.version

    @contextmanager
    def updating(self, options: UpdateOptions, *, by_sender: bool = False) -> Iterator[Update]:
        """The body writes the master copy, while the replicas go on with the old weights."""
        with self._my_turn(), self.fleet.steady():
            self._core.state.require_weights_awake()
            update = Update(self.layout, options, self.version)
            self._is_updating = True
            try:
                with torch.no_grad():
                    yield update
                update.check_complete()
            except BaseException as error:
                if update.has_written:
                    self._change(missing=update.missing_after_failure(), broken_transfer=None)
                if by_sender:
                    self._transfer_broke(error)
                raise
            finally:
                self._is_updating = False
            self._publish(update, options.in_flight)

    def load_adapter(self, name: str, source: object, version: int | None) -> int:
        arguments.check_adapter_name(name)
        version = UpdateOptions(version).version
        with self._my_turn(), self.fleet.steady():
            adapter = self.adapters.place(name)
            joined = join(read_lora(source), *self.outline, self._max_adapter_rank)
            try:
                self._change(updating=True)
                self._master.factors[name] = joined
                self.adapters.loaded(adapter, version)
                self.fleet.ask("load_adapter", name, joined, adapter.version)
            finally:
                self._change(updating=False)
            return adapter.version

    def unload_adapter(self, name: str) -> None:
        def remove(_: object) -> None:
            adapter = self.adapters.named(name)
            self._core.require_unused(adapter)
            self.adapters.remove(adapter)

        with self._my_turn(), self.fleet.steady():
            self._loop.call(remove)
            del self._master.factors[name]
            self.fleet.ask("call", "unload_adapter", name)

    def listen(self, address: str, secret: str | None) -> str:
        with self._my_turn():
            self._receivers.append(Receiver(self, address, secret))
            return self._receivers[-1].address

    def checksums(self) -> dict[str, str]:
        with self._my_turn():
            self._core.state.require_weights_awake()
            if self._core.state.missing:
                raise EngineStateError(self._core.state.incomplete)
            found = self.fleet.ask("call", "checksums")
            if any(each != found[0] for each in found):
                raise EngineStateError("the replicas' weights differ: call update_weights()")
            return found[0] if found else checksums(self._master.tensors(), self.layout.dtype)

    def close(self) -> None:
        self._loop.post(lambda _: self._core.abort_all())  # Ends a drain, which holds the turn.
        if threading.current_thread().name.startswith("rollout-"):
            # A callback, or the garbage collector, on a thread that closing has to wait for.
            threading.Thread(target=self.close).start()
            return
        while self._receivers:
            self._receivers.pop().close()
        with self._turn:
            self._resources.close()

    def _publish(self, update: Update, in_flight: str) -> None:
        """Replicas are only ever sent a whole set of weights, or a change to the one they have."""
        was_missing = self._core.state.missing
        missing = was_missing - update.complete_targets
        try:
            self._change(updating=True)
            if not was_missing:
                self.fleet.broadcast(update.complete_targets, update.version, in_flight)
            elif not missing:
                self.fleet.broadcast(None, update.version, "recompute")
        except BaseException as error:
            self._change(updating=False, missing=frozenset(self.layout.targets))
            self._transfer_broke(error)
            raise
        self._change(updating=False, version=update.version, missing=missing, broken_transfer=None)

    def _change(self, **changes: Any) -> None:
        self._loop.call(lambda _: self._core.change(**changes))
        self.fleet.ask(*(("call", "resume") if self._core.may_launch else ("freeze",)))

    def _transfer_broke(self, error: BaseException) -> None:
        self._loop.call(lambda _: self._core.transfer_broke(str(error) or repr(error)))

    @contextmanager
    def _my_turn(self) -> Iterator[None]:
        self._loop.require_other_thread()
        with self._turn:
            self._loop.require_open()
            if self._is_updating:
                raise EngineStateError("the weights are in use by an update on this very thread")
            yield
