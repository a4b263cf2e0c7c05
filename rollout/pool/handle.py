"""The pool's end of one replica: its calls, and a thread that reads its events until it is lost."""

import pickle
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from rollout.errors import EngineStateError
from rollout.pool.messages import Breakdown, Event, Piece, ReplicaInfo, Reply, Stats
from rollout.threads import SafeFuture


class ReplicaLostError(EngineStateError):
    """A replica has died, broken down or stopped answering."""


def timeout_cause(timeout: float) -> str:
    return f"it did not answer within timeout={timeout:g}: it hangs, or Ray has no room for it"


class Process(Protocol):
    """Where a `Replica` runs."""

    def send(self, *call: object) -> None: ...
    def receive(self, timeout: float) -> bytes: ...
    def kill(self) -> None: ...


class ReplicaHandle:
    """An answer comes after all that the replica said before it has been taken in, and a lost
    replica's calls fail after `on_loss` has returned. Any thread may call it."""

    info: ReplicaInfo

    def __init__(
        self,
        process: Process,
        timeout: float,
        on_pieces: Callable[[list[Piece]], None],
        on_loss: Callable[["ReplicaHandle"], None],
    ) -> None:
        self._process, self._timeout = process, timeout
        self._on_pieces, self._on_loss = on_pieces, on_loss
        self.stats: dict[str, int] = {}
        self.loss: str | None = None  # Its cause.
        self._lock = threading.Lock()
        self._awaited: deque[SafeFuture[Any]] | None = deque()  # None once the reader has ended.
        self.reader = threading.Thread(target=self._read, name="rollout-replica", daemon=True)
        self.reader.start()

    def tell(self, name: str, *arguments: object) -> None:
        self._send(name, arguments, False)

    def ask(self, name: str, *arguments: object) -> SafeFuture[Any]:
        answer: SafeFuture[Any] = SafeFuture()
        with self._lock:
            if self._awaited is None:
                answer.set_exception(ReplicaLostError(self.loss))
            else:
                self._awaited.append(answer)
                self._send(name, arguments, True)
        return answer

    def result(self, answer: SafeFuture[Any]) -> Any:
        if not answer.wait(self._timeout):
            self.kill(timeout_cause(self._timeout))
        return answer.result()

    def call(self, name: str, *arguments: object) -> Any:
        return self.result(self.ask(name, *arguments))

    def kill(self, cause: str) -> None:
        self.loss = self.loss or cause
        self._process.kill()

    def join(self) -> None:
        """Returns once the replica is lost."""
        self.reader.join()

    def _send(self, *call: object) -> None:
        try:
            self._process.send(*call)
        except Exception as error:
            self.kill(f"a call could not be sent: {error}")

    def _read(self) -> None:
        try:
            while self.loss is None:
                self._take(pickle.loads(self._process.receive(self._timeout)))
        except Exception as error:
            self.kill(str(error) or repr(error))
        self._on_loss(self)
        with self._lock:
            awaited, self._awaited = self._awaited, None
        for answer in awaited or ():
            answer.set_exception(ReplicaLostError(self.loss))

    def _take(self, events: list[Event]) -> None:
        if pieces := [each for each in events if isinstance(each, Piece)]:
            self._on_pieces(pieces)
        assert self._awaited is not None
        for each in events:
            match each:
                case Stats(values):
                    self.stats = values
                case Reply(value, None):
                    self._awaited.popleft().set_result(value)
                case Reply(_, error):
                    self._awaited.popleft().set_exception(error)
                case Breakdown(cause):
                    raise ReplicaLostError(cause)
