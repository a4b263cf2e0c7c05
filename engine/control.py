"""The calls that change an engine's state, made safe for any thread and taken one at a time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from rollout.engine import arguments
from rollout.engine.adapters import join
from rollout.engine.core import Core
from rollout.engine.loop import Loop
from rollout.engine.options import Options
from rollout.engine.state import State
from rollout.errors import EngineStateError
from rollout.weights.checksums import checksums
from rollout.weights.lora import read_lora
from rollout.weights.sources import Entries
from rollout.weights.update import Update, UpdateOptions

if TYPE_CHECKING:
    from rollout.weights.remote.receiver import Receiver


class Control:
    def __init__(self, loop: Loop, options: Options) -> None:
        self._loop, self._options = loop, options
        self._turn = threading.RLock()
        self.layout = loop.call(lambda core: core.runner.layout)
        self.outline, self.adapters = loop.call(lambda core: (core.runner.outline, core.adapters))
        team = loop.call(lambda core: core.runner.team)
        team.when_broken(lambda: loop.post(Core.stats))  # Any command wakes the loop, to find out.
        self.version = 0
        self._receivers: list[Receiver] = []

    def pause(self, mode: str) -> None:
        arguments.check_pause_mode(mode)
        with self._my_turn():
            idle = self._loop.call(lambda core: core.pause(mode))
            try:
                idle.result()
            except BaseException:  # Interrupted, so the requests that remain are frozen.
                self._loop.post(lambda core: core.pause("keep"))
                raise

    def resume(self) -> None:
        with self._my_turn():
            self._loop.call(Core.resume)

    def sleep(self, level: int) -> None:
        arguments.check_sleep_level(level)
        with self._my_turn():
            self._loop.call(lambda core: core.sleep(level))

    def wake(self, *tags: str) -> None:
        wanted = arguments.tags_to_wake(tags)
        with self._my_turn():
            self._loop.call(lambda core: core.wake(wanted))

    def update(self, entries: Entries, options: UpdateOptions) -> int:
        Update(self.layout, options).check_source(entries)
        with self.updating(options) as update:
            update.write_source(entries)
        return update.version

    @contextmanager
    def updating(self, options: UpdateOptions, *, by_sender: bool = False) -> Iterator[Update]:
        """The engine stands still while the body writes. After an error no mix can serve."""
        with self._holding_weights() as state:
            update = Update(self.layout, options, state.version)
            try:
                yield update
                update.check_complete()
                missing = state.missing - update.complete_targets
                keep_kv = options.in_flight == "keep_kv"
                self._loop.post(lambda core: core.updated(update.version, missing, keep_kv=keep_kv))
                self.version = update.version
            except BaseException as error:
                lost = update.missing_after_failure() if update.has_written else frozenset[str]()
                blame = str(error) if by_sender else None
                self._loop.post(lambda core: core.update_failed(lost, blame))
                raise

    def load_adapter(self, name: str, source: object, version: int | None) -> int:
        arguments.check_adapter_name(name)
        version = UpdateOptions(version).version
        with self._my_turn():
            self.adapters.place(name)  # Refuses before anything is read.
            joined = join(read_lora(source), *self.outline, self._options.max_adapter_rank)
            return self._loop.call(lambda core: core.load_adapter(name, joined, version))

    def unload_adapter(self, name: str) -> None:
        with self._my_turn():
            adapter = self.adapters.named(name)
            self._loop.call(lambda core: core.unload_adapter(adapter))

    def listen(self, address: str, secret: str | None) -> str:
        from rollout.weights.remote.receiver import Receiver  # Loads ZeroMQ.

        with self._my_turn():
            self._loop.require_open()
            self._receivers.append(Receiver(self, address, secret))
            return self._receivers[-1].address

    def checksums(self) -> dict[str, str]:
        with self._holding_weights() as state:
            if state.missing:
                raise EngineStateError(state.incomplete)
            tensors = ((each.name, each.load()) for each in self.layout.entries())
            return checksums(tensors, self.layout.dtype)

    def close(self) -> None:
        """Waits for an update on another thread, which must not lose the memory that it writes."""
        self._loop.post(Core.abort_all)  # Ends a drain, which would hold the turn.
        if self._loop.is_current_thread or any(each.is_current_thread for each in self._receivers):
            # A callback, or the garbage collector, on a thread that closing has to wait for.
            threading.Thread(target=self.close).start()
            return
        while self._receivers:
            self._receivers.pop().close()
        with self._turn:
            self._loop.close()

    @contextmanager
    def _my_turn(self) -> Iterator[None]:
        self._loop.require_other_thread()
        with self._turn:
            yield

    @contextmanager
    def _holding_weights(self) -> Iterator[State]:
        with self._my_turn():
            if self._loop.call(lambda core: core.state.updating):
                raise EngineStateError("the weights are in use by an update on this very thread")
            try:
                with torch.no_grad():
                    yield self._loop.call(Core.hold_weights)
            finally:
                try:
                    self.layout.wait_for_copies()
                finally:
                    self._loop.post(Core.release_weights)
