"""The engine's thread: it applies the queued commands, takes a step, and starts over."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from rollout.engine.core import Core
from rollout.errors import EngineStateError
from rollout.kernels.cpu.workers import dismiss_workers

T = TypeVar("T")
_Command = tuple[Callable[[Core], Any], "Future[Any]"]
_CLOSED = "the engine is closed: create a new Engine"


class Loop:
    """Autocast, grad mode, the default device and the current stream all belong to a thread, so
    the caller's settings never reach the engine's arithmetic."""

    def __init__(self, make_core: Callable[[], Core], *, on_cpu: bool = False) -> None:
        """With `on_cpu`, the engine and its callers take turns to have OpenMP's workers."""
        self._on_cpu = on_cpu
        self._commands: SimpleQueue[_Command | None] = SimpleQueue()  # None asks for the end.
        self._refusal: EngineStateError | None = None  # Once no more commands are taken.
        self._closing = threading.RLock()  # The garbage collector may close from anywhere.
        started: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(make_core, started), name="rollout-engine", daemon=True
        )
        self._thread.start()
        try:
            started.result()
        except BaseException:
            self.close()
            raise

    def post(self, command: Callable[[Core], T]) -> "Future[T]":
        """Queues a command, which runs between two steps. Commands run in order."""
        done: Future[T] = Future()
        if self._on_cpu and not self.is_current_thread:
            dismiss_workers()
        with self._closing:
            try:
                self.require_open()
                self._commands.put((command, done))
            except EngineStateError as error:
                done.set_exception(error)
        return done

    def call(self, command: Callable[[Core], T]) -> T:
        self.require_other_thread()
        return self.post(command).result()

    def require_other_thread(self) -> None:
        if self.is_current_thread:
            raise EngineStateError(
                "a request's callback runs on the engine's own thread, so it cannot wait for the "
                "engine; call submit() there, or hand the work to another thread"
            )

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def require_open(self) -> None:
        if (refusal := self._refusal) is not None:
            raise EngineStateError(*refusal.args) from refusal.__cause__

    def close(self) -> None:
        with self._closing:
            self._refusal = EngineStateError(_CLOSED)
            self._commands.put(None)
        if not self.is_current_thread:
            self._thread.join()

    def _run(self, make_core: Callable[[], Core], started: "Future[None]") -> None:
        with torch.no_grad():
            try:
                core = make_core()
            except BaseException as error:
                started.set_exception(error)
                return
            started.set_result(None)
            try:
                while self._apply_commands(core):
                    core.step()
            except BaseException as cause:
                self._break_down(core, cause)
            finally:
                core.close()

    def _break_down(self, core: Core, cause: BaseException) -> None:
        """Fails all who wait. The memory stays until `close`, as an update may be writing it."""
        what = str(cause) if isinstance(cause, EngineStateError) else repr(cause)
        error = EngineStateError(f"the engine has broken down ({what}): create a new Engine")
        error.__cause__ = cause
        with self._closing:
            self._refusal = error
        try:
            core.fail_all(error)
        finally:
            while (item := self._commands.get()) is not None:
                item[1].set_exception(error)

    def _apply_commands(self, core: Core) -> bool:
        """Applies those queued now, or if idle waits for one. Returns False at the end."""
        if self._on_cpu and not core.has_work:
            dismiss_workers()
        for _ in range(self._commands.qsize() or not core.has_work):
            if (item := self._commands.get()) is None:
                return False
            command, done = item
            try:
                done.set_result(command(core))
            except BaseException as error:
                done.set_exception(error)
        return True
