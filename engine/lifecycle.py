"""Pause, sleep, updates and adapters: the calls that change an engine's or a pool's state.

They run one at a time on a control thread, which no signal interrupts. A caller that is interrupted
waits for a call that has begun, so each call either happens whole or does not happen.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch

from rollout import checks
from rollout.engine.adapters import Joined, join
from rollout.engine.execution.memory import TAGS
from rollout.engine.execution.stored import StoredModel
from rollout.engine.executor import Executor
from rollout.errors import EngineStateError, RequestError, WeightError
from rollout.threads import CommandThread, SafeFuture
from rollout.weights.lora import read_lora
from rollout.weights.update import Update, UpdateOptions

if TYPE_CHECKING:
    from rollout.weights.transfer.receiver import Receiver

T = TypeVar("T")
_POLL_SECONDS = 0.05


class _Turn(Generic[T]):
    """One call. Its caller holds `caller` until it has the result or gives up."""

    def __init__(self) -> None:
        self.caller, self.done, self.has_begun = threading.Lock(), SafeFuture[T](), False

    def begin(self, command: Callable[["_Turn[T]"], T]) -> T:
        self.has_begun = True
        if not self.caller.locked():
            raise EngineStateError("the caller was interrupted")
        return command(self)


class Lifecycle:
    def __init__(self, executor: Executor, max_adapter_rank: int) -> None:
        self.executor, self.max_adapter_rank = executor, max_adapter_rank
        self.loop, self.adapters = executor.loop, executor.adapters
        self._receivers: list[Receiver] = []
        self._writer: threading.Thread | None = None  # The caller of an update in progress.
        self._control = CommandThread("rollout-control", self._serve)

    def start(self) -> None:
        self.executor.start()
        self.store = self.executor.store
        self.loop.change(missing=frozenset(self.store.targets))
        self._control.start()

    def abort(self) -> None:
        self.loop.require_other_thread()
        self.loop.abort().result()
        self.executor.sync()

    def stats(self) -> dict[str, int]:
        self.loop.require_other_thread()
        self.executor.sync()
        return self.loop.call(lambda _: self.loop.stats())

    def pause(self, mode: str) -> None:
        mode = checks.choice("mode", mode, ("keep", "wait", "abort"))

        def pause(turn: _Turn[None]) -> None:
            if mode == "wait":
                drained = self.loop.drain()
                self.executor.follow_state()
                while not drained.wait(_POLL_SECONDS) and turn.caller.locked():
                    pass  # After an interrupt, the requests that remain are frozen.
            self._change(paused=True, draining=False)
            if mode == "abort":
                self.abort()

        self._in_turn(pause, within_update=mode != "wait")

    def resume(self) -> None:
        self._in_turn(lambda _: self._change(paused=False), within_update=True)

    def sleep(self, level: int) -> None:
        if (level := checks.integer("level", level)) not in (1, 2):
            raise RequestError(
                f"level must be 1 (keep the weights) or 2 (discard them), not {level}"
            )

        def sleep() -> None:
            missing = self.store.targets if level == 2 else self.loop.state.missing
            self.executor.sleep(level)
            self.loop.change(asleep=frozenset(TAGS), missing=frozenset(missing))

        self._while_frozen(sleep)

    def wake(self, *tags: str) -> None:
        wanted = {checks.choice("a tag", tag, TAGS) for tag in tags or TAGS}

        def wake() -> None:
            if waking := (asleep := self.loop.state.asleep) & wanted:
                self.executor.wake(waking)
                self.loop.change(asleep=asleep - waking)

        self._while_frozen(wake, within_update=True)

    def update(
        self, options: UpdateOptions, write: Callable[[Update], None], *, by_sender: bool = False
    ) -> int:
        """Calls `write` on this thread and its stream. If that fails, no mix of weights serves."""
        device, had_grad = self.store.device, torch.is_grad_enabled()
        stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        ready: SafeFuture[Update | None] = SafeFuture()
        failure: str | None = "the caller was interrupted"
        caller = threading.current_thread()

        def transact(turn: _Turn[int]) -> int:
            self.loop.state.require_weights_awake()
            update = Update(self.store, options, self.loop.state.version)
            with self._frozen(at_once=self.executor.serves_from_store):
                self._writer = caller
                ready.set_result(update)
                with turn.caller:  # Free once the caller has finished writing, in whatever way.
                    self._writer = None
                if stream is not None:
                    stream.synchronize()
                self._change(frozen=True)
                if failure is None:
                    self._publish(update, options.in_flight)
                else:
                    lost = update.missing_after_failure() if update.has_written else None
                    self._record_failure(lost, failure if by_sender else None)
            return update.version

        def hold(turn: _Turn[int]) -> None:
            nonlocal failure
            turn.done.add_done_callback(lambda _: None if ready.done() else ready.set_result(None))
            if (update := ready.result()) is None:
                return
            try:
                torch.set_grad_enabled(False)
                write(update)
                self.store.wait_for_copies()
                update.check_complete()
                torch.set_grad_enabled(had_grad)
                failure = None
            except BaseException as error:
                torch.set_grad_enabled(had_grad)
                failure = str(error) or repr(error)
                raise

        return self._in_turn(transact, hold)

    def load_adapter(self, name: str, source: object, version: int | None) -> int:
        if not isinstance(name, str) or not name:
            raise WeightError(f"an adapter's name must be a non-empty string, not {name!r}")
        version = UpdateOptions(version).version
        self._control.require_open()
        self.adapters.place(name)  # Refuses before anything is read.
        return self.store_adapter(str(name), self.read_adapter(source), version)

    def read_adapter(self, source: object) -> Joined:
        return join(read_lora(source), self.executor.model, self.max_adapter_rank)

    def store_adapter(self, name: str, factors: Joined, version: int | None) -> int:
        def store() -> int:
            adapter = self.adapters.place(name)
            new_version = adapter.version + 1 if version is None else version
            self.executor.store_adapter(adapter, factors, new_version)
            self.adapters.loaded(adapter, factors, new_version)
            return new_version

        return self._while_frozen(store, within_update=True)

    def unload_adapter(self, name: str) -> None:
        def remove(_: object) -> Any:
            adapter = self.adapters.named(name)
            if count := sum(sequence.adapter is adapter for sequence in self.loop.unfinished()):
                raise EngineStateError(
                    f"adapter {name!r} has {count} unfinished samples: wait, or abort them"
                )
            self.adapters.remove(adapter)
            return adapter

        self._while_frozen(
            lambda: self.executor.store_adapter(self.loop.call(remove), None, 0), within_update=True
        )

    def store_draft(self, draft: StoredModel) -> None:
        self._while_frozen(lambda: self.executor.store_draft(draft), within_update=True)

    def checksums(self) -> dict[str, str]:
        def checksums() -> dict[str, str]:
            self.loop.state.require_weights_awake()
            if self.loop.state.missing:
                raise EngineStateError(self.loop.state.incomplete)
            return self.executor.checksums()

        return self._while_frozen(checksums)

    def listen(self, address: str, secret: str | None) -> str:
        from rollout.weights.transfer.receiver import Receiver  # Loads ZeroMQ.

        def listen(_: object) -> str:
            self.loop.commands.require_open()
            self._receivers.append(Receiver(self, address, secret))
            return self._receivers[-1].address

        return self._in_turn(listen, within_update=True)

    def close(self) -> None:
        """Waits for an update on another thread, which must not lose the memory that it writes."""
        if not self._control.is_in_this_process:
            return
        self.loop.abort()  # Ends a drain, which holds up the control thread.
        for receiver in self._receivers:
            receiver.stop()
        self._control.close()
        if not self._control.has_started:
            self.executor.close()
        # A callback or the garbage collector may run on a thread that closing has to wait for.
        ours = [self._control.thread, self._writer, *(each.thread for each in self._receivers)]
        if (current := threading.current_thread()) not in ours and not self.executor.owns(current):
            self._control.join()

    def _serve(self) -> None:
        with torch.no_grad():
            while self._control.run_commands(wait=True):
                pass
        for receiver in self._receivers:
            receiver.stop()
            receiver.thread.join()
        self.executor.close()

    def _in_turn(
        self,
        command: Callable[[_Turn[T]], T],
        hold: Callable[[_Turn[T]], object] = lambda turn: turn.done.wait(),
        *,
        within_update: bool = False,
    ) -> T:
        """Runs `command` on the control thread, and `hold` on this one."""
        self.loop.require_other_thread()
        turn: _Turn[T] = _Turn()
        if (
            threading.current_thread() is self._writer
        ):  # The control thread is waiting for this one.
            if within_update and self.executor.serves_from_store:
                return command(turn)
            raise EngineStateError("the weights are in use by an update on this very thread")
        try:
            with turn.caller:
                self._control.post(lambda: turn.begin(command), turn.done)
                hold(turn)
            self.loop.yield_cores()
            return turn.done.result()
        except BaseException:
            if turn.has_begun:
                turn.done.wait()
            raise

    def _while_frozen(self, command: Callable[[], T], *, within_update: bool = False) -> T:
        def frozen(_: object) -> T:
            with self._frozen():
                return command()

        return self._in_turn(frozen, within_update=within_update)

    @contextmanager
    def _frozen(self, *, at_once: bool = True) -> Iterator[None]:
        with self.executor.exclusively():
            before = self.loop.state.frozen
            try:
                if at_once:
                    self._change(frozen=True)
                yield
            finally:
                self._change(frozen=before)

    def _change(self, **changes: Any) -> None:
        self.loop.change(**changes)
        self.executor.follow_state()

    def _publish(self, update: Update, in_flight: str) -> None:
        try:
            self.executor.publish(update, in_flight)
        except Exception as error:
            self._record_failure(frozenset(self.store.targets), str(error))
            raise
        missing = self.loop.state.missing - update.complete_targets
        self.loop.change(version=update.version, missing=missing, broken_transfer=None)

    def _record_failure(self, lost: frozenset[str] | None, broken_transfer: str | None) -> None:
        """`lost` is None if nothing was written. `broken_transfer` blames another process."""
        state = self.loop.state
        missing = state.missing if lost is None else lost
        if lost or broken_transfer:
            self.loop.change(
                missing=missing,
                broken_transfer=broken_transfer if missing else None,
                failed_transfers=state.failed_transfers + bool(broken_transfer),
            )
