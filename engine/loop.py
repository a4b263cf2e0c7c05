"""The engine's thread: it runs the queued commands, takes a step, and starts over."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Generic, Protocol, TypeVar

import torch

from rollout.engine.recorder import Recorder
from rollout.engine.sequence import Sequence
from rollout.engine.state import State
from rollout.errors import EngineStateError, RequestError
from rollout.kernels.cpu.workers import dismiss_workers
from rollout.threads import CommandThread, SafeFuture, require_process


class Batcher(Protocol):
    """What runs the sequences: an engine's `Core`, or a pool's `Dispatcher`."""

    recorder: Recorder

    @property
    def is_empty(self) -> bool: ...

    def has_work(self, *, may_launch: bool) -> bool:
        """Whether to call `step` even if no command comes."""

    def step(self, version: int, *, may_launch: bool) -> None: ...

    def unfinished(self) -> list[Sequence]: ...

    def add(self, sequences: list[Sequence]) -> None: ...

    def stream(self, sequences: Iterable[Sequence]) -> None:
        """Gives each one's listener its output so far, and from now on every new token."""

    def abort(self, sequences: Iterable[Sequence]) -> None: ...

    def fail(self, sequences: Iterable[Sequence], error: BaseException) -> None: ...

    def fail_all(self, error: BaseException) -> None: ...

    def stats(self) -> dict[str, int]: ...

    def close(self) -> None: ...


B = TypeVar("B", bound=Batcher)
T = TypeVar("T")


class Loop(Generic[B]):
    """Any thread may call it and read its `state`, which only this thread replaces.

    Autocast, grad mode, the default device and the current stream all belong to a thread, so the
    caller's settings never reach the engine's arithmetic.
    """

    batcher: B

    def __init__(self, make_batcher: Callable[[], B], *, on_cpu: bool = False) -> None:
        self.state, self._on_cpu = State(), on_cpu
        self._held: list[Sequence] = []  # Submitted during a pause, so a drain leaves them out.
        self._drained: SafeFuture[None] | None = None
        self._started: SafeFuture[None] = SafeFuture()
        self.commands = CommandThread("rollout-engine", lambda: self._run(make_batcher))

    def start(self) -> None:
        self.commands.start()
        self._started.result()

    def post(self, command: Callable[[B], T]) -> SafeFuture[T]:
        """Queues a command, which runs between two steps."""
        self.yield_cores()
        return self.commands.post(lambda: command(self.batcher))

    def call(self, command: Callable[[B], T]) -> T:
        self.require_other_thread()
        return self.post(command).result()

    def submit(self, sequences: list[Sequence]) -> SafeFuture[None]:
        return self.post(lambda _: self._add(sequences))

    def abort(self, sequences: list[Sequence] | None = None) -> SafeFuture[None]:
        """These, or all."""
        return self.post(
            lambda batcher: batcher.abort(self.unfinished() if sequences is None else sequences)
        )

    def change(self, **changes: Any) -> None:
        self.call(lambda _: self._change(changes))

    def drain(self) -> SafeFuture[None]:
        """Pauses, but lets the running requests go on until they, and so the future, are done."""

        def begin(batcher: B) -> SafeFuture[None]:
            if not batcher.is_empty and (refusal := self.state.refusal(counting_pause=False)):
                raise EngineStateError(f"the running requests cannot finish, as {refusal}")
            self._change({"paused": True, "draining": True})
            self._drained = SafeFuture()
            return self._drained

        return self.call(begin)

    def stats(self) -> dict[str, int]:
        """Call it from a command."""
        counts, state = self.batcher.stats(), self.state
        hits, prompts = counts.get("cached_tokens", 0), counts.get("prompt_tokens", 0)
        return counts | {
            "cache_hit_percent": 100 * hits // max(prompts, 1),
            "failed_transfers": state.failed_transfers,
            "waiting": max(0, len(self.unfinished()) - counts["running"]),
            "version": state.version,
            "paused": state.paused,
            "asleep": bool(state.asleep),
            "missing_weights": len(state.missing),
        }

    def unfinished(self) -> list[Sequence]:
        """Call it from a command."""
        return [
            *self.batcher.unfinished(),
            *(sequence for sequence in self._held if sequence.ending is None),
        ]

    def require_ready(self) -> None:
        """Raises if a call that waits for tokens would wait for ever."""
        self.require_other_thread()
        self.commands.require_open()
        if refusal := self.state.refusal():
            raise refusal

    def require_other_thread(self) -> None:
        """Call it before any wait for the engine."""
        require_process(self.commands.process)
        if self.commands.is_current:
            raise EngineStateError(
                "a request's callback runs on the engine's own thread, so it cannot wait for the "
                "engine; call submit() there, or hand the work to another thread"
            )

    def yield_cores(self) -> None:
        """On a CPU, the engine and its callers take turns to have OpenMP's workers."""
        if self._on_cpu and not self.commands.is_current and self.commands.is_in_this_process:
            dismiss_workers()

    def close(self) -> None:
        self.commands.close()
        self.commands.join()

    def _run(self, make_batcher: Callable[[], B]) -> None:
        with torch.no_grad():
            self._started.settle(lambda: setattr(self, "batcher", make_batcher()))
            if self._started.exception():
                return
            try:
                while self._run_commands():
                    self.batcher.step(self.state.version, may_launch=self.state.may_launch)
                    if self.batcher.is_empty:
                        self._finish_drain()
            except BaseException as cause:
                self._break_down(cause)
            finally:
                self.batcher.abort(self.unfinished())
                self._finish_drain()
                self.batcher.close()

    def _run_commands(self) -> bool:
        is_idle = not self.batcher.has_work(may_launch=self.state.may_launch)
        if is_idle and self._on_cpu:
            dismiss_workers()
        return self.commands.run_commands(wait=is_idle)

    def _add(self, sequences: Iterable[Sequence]) -> None:
        accepted = []
        for sequence in sequences:
            if (adapter := sequence.adapter) and not adapter.is_loaded:
                self.batcher.fail(
                    [sequence], RequestError(f"adapter {adapter.name!r} was unloaded")
                )
            elif sequence.is_awaited and self.state.broken_transfer:
                self.batcher.fail([sequence], self.state.refusal() or EngineStateError())
            else:
                accepted.append(sequence)
        (self._held.extend if self.state.paused else self.batcher.add)(accepted)

    def _change(self, changes: dict[str, Any]) -> None:
        self.state = replace(self.state, **changes)
        if changes.get("broken_transfer") and (refusal := self.state.refusal()):
            # A caller that is blocked on tokens must not wait for a sender that may be gone.
            self.batcher.fail(
                [sequence for sequence in self.unfinished() if sequence.is_awaited], refusal
            )
        held, self._held = self._held, []
        self._add(sequence for sequence in held if sequence.ending is None)

    def _finish_drain(self) -> None:
        if self._drained is not None:
            self._drained.set_result(None)
            self._drained = None

    def _break_down(self, cause: BaseException) -> None:
        """Fails all who wait. The memory stays until `close`, as an update may be writing it."""
        what = str(cause) if isinstance(cause, EngineStateError) else repr(cause)
        error = EngineStateError(f"the engine has broken down ({what}): create a new Engine")
        error.__cause__ = cause
        self.commands.refuse(error)
        try:
            self.batcher.fail_all(error)
            self.batcher.fail(self.unfinished(), error)
            self._finish_drain()
        finally:
            self.commands.fail_commands()
