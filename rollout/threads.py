"""Ways to wait for another thread that Ctrl-C cannot break. Every layer may import this module.

A signal's exception can strike the main thread between any two lines. A lock that Python code takes
or frees, as `threading.Condition` does, may then stay held for good. So the main thread only uses
what is written in C: `SimpleQueue`, and a plain lock in a `with` statement.
"""

import _thread
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from rollout.errors import EngineStateError

T = TypeVar("T")


class _Condition(_thread.RLock):  # type: ignore[misc]
    """As much of a `Condition` as a `Future` needs, entered and left in C."""

    def __init__(self) -> None:
        self.sleepers: list[threading.Lock] = []

    def notify_all(self) -> None:
        while self.sleepers:
            self.sleepers.pop().release()


class SafeFuture(Future[T]):
    """A wait for it that is interrupted can be repeated, and never blocks whoever settles it."""

    def __init__(self) -> None:
        super().__init__()
        self._condition: Any = _Condition()
        self._process = os.getpid()

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether it is done."""
        if self.done():
            return True
        require_process(self._process)
        (sleeper := threading.Lock()).acquire()
        with self._condition:
            if self.done():
                return True
            self._condition.sleepers.append(sleeper)
        sleeper.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        with self._condition:
            if sleeper in self._condition.sleepers:
                self._condition.sleepers.remove(sleeper)
        return self.done()

    def result(self, timeout: float | None = None) -> T:
        if not self.wait(timeout):
            raise TimeoutError
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.wait(timeout):
            raise TimeoutError
        return super().exception()

    def settle(self, call: Callable[[], T]) -> None:
        """With the call's result, or with whatever it raises."""
        try:
            self.set_result(call())
        except BaseException as error:
            self.set_exception(error)


class CommandThread:
    """A thread that runs other threads' commands, in order. `main` must call `run_commands` until
    that returns False."""

    def __init__(self, name: str, main: Callable[[], None]) -> None:
        self._commands: SimpleQueue[tuple[Callable[[], Any], SafeFuture[Any]] | None] = (
            SimpleQueue()
        )
        self._refusal: EngineStateError | None = None
        self._lock = threading.RLock()  # The garbage collector may close it from anywhere.
        self.process, self._ended = os.getpid(), SafeFuture[None]()
        self.thread = threading.Thread(None, self._ended.settle, name, [main], daemon=True)
        self.has_started = False

    def start(self) -> None:
        self.has_started = True
        _thread.start_new_thread(self.thread.start, ())  # `Thread.start` waits on a `Condition`.

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self.thread

    @property
    def is_in_this_process(self) -> bool:
        return os.getpid() == self.process

    def post(self, command: Callable[[], T], done: SafeFuture[T] | None = None) -> SafeFuture[T]:
        require_process(self.process)
        done = done or SafeFuture()
        with self._lock:
            if self._refusal is None:
                self._commands.put((command, done))
                return done
        done.settle(self.require_open)
        return done

    def run_commands(self, *, wait: bool) -> bool:
        """Those that are queued now, or else with `wait` the next. Returns False at the end."""
        for _ in range(self._commands.qsize() or wait):
            if (item := self._commands.get()) is None:
                return False
            item[1].settle(item[0])
        return True

    def require_open(self) -> Any:
        require_process(self.process)
        if (refusal := self._refusal) is not None:
            raise EngineStateError(*refusal.args) from refusal.__cause__

    def refuse(self, refusal: EngineStateError) -> None:
        """Later commands fail with this."""
        with self._lock:
            self._refusal = refusal

    def fail_commands(self) -> None:
        """In place of `run_commands`, after `refuse`. Returns at the end."""
        while (item := self._commands.get()) is not None:
            item[1].settle(self.require_open)

    def close(self) -> None:
        """The commands that are queued still run."""
        self.refuse(EngineStateError("the engine is closed: create a new Engine"))
        self._commands.put(None)

    def join(self) -> None:
        if self.has_started:
            self._ended.result()
            self.thread.join()


def require_process(process: int) -> None:
    if os.getpid() != process:
        raise EngineStateError(
            f"the engine belongs to process {process}, and a fork such as a DataLoader's worker "
            "has none of its threads: call it from there, or create an Engine here"
        )


def in_background(call: Callable[[], T]) -> SafeFuture[T]:
    """On a thread that can be left behind, as an executor's cannot: it holds up the exit."""
    outcome: SafeFuture[T] = SafeFuture()
    threading.Thread(target=outcome.settle, args=[call], daemon=True).start()
    return outcome
