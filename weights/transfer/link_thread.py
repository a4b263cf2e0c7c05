"""The thread on which a sender's sockets and transport are opened, used and closed.

Python raises KeyboardInterrupt on the main thread alone. So an exchange with the engines that has
begun here is finished, and both ends stay in step, wherever the caller is interrupted.
"""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from rollout.errors import TransferError

T = TypeVar("T")
_CLOSE_SECONDS = 5.0


class LinkThread:
    """Callers use only `SimpleQueue`, as an interrupt can leave a `Future` or an `Event` locked."""

    def __init__(self) -> None:
        # Closed when the thread ends. In a forked child the thread never ends, and its frame keeps
        # these alive: their destructors would close connections that the parent is using.
        self.resources = ExitStack()
        self.is_stopped = False
        self._process = os.getpid()
        self._calls: SimpleQueue[tuple[Callable[[], Any], SimpleQueue[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="rollout-sender", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def call(self, function: Callable[[], T], timeout: float | None = None) -> T:
        """Runs it after the calls before it. It goes on running if the wait ends early."""
        self.require_running()
        outcome: SimpleQueue[tuple[T, BaseException | None]] = SimpleQueue()
        self._calls.put((function, outcome))
        try:
            result, error = outcome.get(timeout=timeout)
        except Empty:
            raise TransferError(f"the engines did not answer within {timeout:g} s") from None
        if error is not None:
            raise error
        return result

    def require_running(self) -> None:
        if self.is_stopped:
            raise TransferError("the sender has closed its connection")

    def stop(self) -> None:
        """May be repeated. If an engine hangs, the thread goes on closing after this returns."""
        if os.getpid() != self._process:
            return
        self.is_stopped = True
        self._calls.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        with self.resources:
            while self._run_one():
                pass

    def _run_one(self) -> bool:
        """Its own frame, so that an idle thread keeps no sender from being collected."""
        if (call := self._calls.get()) is None:
            return False
        function, outcome = call
        try:
            outcome.put((function(), None))
        except BaseException as error:
            outcome.put((None, error))
        return True
