"""The thread on which a sender's sockets and transport are opened, used and closed.

Python raises KeyboardInterrupt on the main thread alone. So an exchange with the engines that has
begun here is finished, and both ends stay in step, wherever the caller is interrupted.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

from rollout.errors import TransferError
from rollout.threads import CommandThread

T = TypeVar("T")
_CLOSE_SECONDS = 5.0


class LinkThread(CommandThread):
    def __init__(self) -> None:
        super().__init__("rollout-sender", self._run)
        # Closed when the thread ends. In a forked child the thread never ends, and its frame keeps
        # these alive: their destructors would close connections that the parent is using.
        self.resources = ExitStack()
        self.is_stopped = False

    def call(self, function: Callable[[], T], timeout: float | None = None) -> T:
        """Runs it after the calls before it. It goes on running if the wait ends early."""
        self.require_open()
        if not (outcome := self.post(function)).wait(timeout):
            raise TransferError(f"the engines did not answer within {timeout:g} s")
        return outcome.result()

    def require_open(self) -> None:
        if self.is_stopped:
            raise TransferError("the sender has closed its connection")

    def stop(self) -> None:
        """May be repeated. If an engine hangs, the thread goes on closing after this returns."""
        if self.is_in_this_process:
            self.is_stopped = True
            self.close()
            if self.has_started and not self.is_current:
                self._ended.wait(_CLOSE_SECONDS)

    def _run(self) -> None:
        with self.resources:
            while self.run_commands(wait=True):
                pass
