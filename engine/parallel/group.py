"""The ranks of one engine, as one of them sees the others. Most engines have a TP group of one."""

import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from subprocess import Popen
from typing import Any, TypeVar

import torch
from torch import Tensor

from rollout.engine.parallel.collectives import Collectives, connect
from rollout.engine.parallel.connection import Connection
from rollout.engine.parallel.wire import Wire
from rollout.errors import EngineStateError
from rollout.threads import in_background

T = TypeVar("T")


class TPGroup:
    """Rank 0 has a connection to every other rank, and makes calls on them. Once a rank is lost or
    fails in a call, the group is broken for good: every wait ends, and every call raises."""

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        sockets: Mapping[int, socket.socket] = {},
        classes: Sequence[type] = (),
        processes: Sequence[Popen[bytes]] = (),
    ) -> None:
        """`classes` are those that messages may hold. `processes` end with the TP group."""
        self.rank, self.size, self._processes = rank, size, processes
        self._wire = Wire(classes)
        self._collectives: Collectives | None = None
        self._broken: Future[str] = Future()
        self._breaking = threading.RLock()
        self._aborter = threading.Thread(target=self._abort, name="rollout-abort", daemon=True)
        self._connections = [
            Connection(sockets[at], at, self._wire, self._break) for at in sorted(sockets)
        ]
        for connection in self._connections:
            connection.start()

    def check(self) -> None:
        if self._broken.done():
            raise EngineStateError(f"the TP group is broken, as {self._broken.result()}")

    def when_broken(self, callback: Callable[[], object]) -> None:
        self._broken.add_done_callback(lambda _: callback())

    def send(self, *message: object) -> None:
        """From rank 0 to all the others, or from one of them to rank 0."""
        encoded = self._wire.encode(message)
        with self._breaking:  # A rank that leaves once it has read this must not deprive the next.
            self.check()
            for connection in self._connections:
                connection.send(encoded)

    def receive(self) -> list[Any]:
        """One message from each rank that `send` reaches."""
        with self.guarded():
            return [connection.receive() for connection in self._connections]

    def decided(self, decide: Callable[[], T]) -> T:
        """What rank 0 decides."""
        if self.rank:
            ((decision,),) = self.receive()
        else:
            self.send(decision := decide())
        return decision  # type: ignore[no-any-return]

    @contextmanager
    def collective_rpc_async(self, *command: object) -> Iterator[None]:
        """Has the other ranks run the body too. If it fails anywhere, the TP group is broken."""
        with self.guarded():
            if self.rank == 0 and self._connections:
                self.send(*command)
            yield

    @contextmanager
    def collective_rpc(self, *command: object) -> Iterator[None]:
        """The same, but it waits until they have."""
        with self.collective_rpc_async(*command):
            yield
            if self.rank == 0:
                self.receive()
            else:
                self.send()

    def all_agree(self, is_so: bool) -> bool:
        """Every rank calls it, and gets the same answer."""
        if self.rank:
            self.send(is_so)
        return self.decided(lambda: all([is_so, *(each for (each,) in self.receive())]))

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Any exception breaks the TP group."""
        try:
            yield
        except BaseException as error:
            if not self._connections:
                raise
            wait([self._broken], 0.5)  # If another rank is to blame, its connection says so.
            is_ours = not self._broken.done()
            self._break(f"rank {self.rank} failed with {type(error).__name__}: {error}")
            if not is_ours and isinstance(error, Exception):
                self.check()
            raise

    def join(self, unique_id: str, device: torch.device) -> None:
        with self.guarded():
            joined: Future[Any] = in_background(
                lambda: connect(unique_id, self.rank, self.size, device)
            )
            wait([joined, self._broken], return_when="FIRST_COMPLETED")
            self.check()
            self._collectives = joined.result()

    def broadcast(self, tensor: Tensor, root: int = 0) -> Tensor:
        """In place."""
        if self._collectives is not None:
            self._collectives.broadcast(_bytes(tensor), root)
        return tensor

    def gather(self, columns: Tensor) -> Tensor:
        """Every rank's columns side by side."""
        assert self._collectives is not None
        every = columns.new_empty(self.size, *columns.shape)
        self._collectives.all_gather(_bytes(columns), _bytes(every))
        return every.transpose(0, 1).reshape(len(columns), -1)

    def close(self) -> None:
        """Drop every graph first."""
        if self._connections:
            self._break(f"rank {self.rank} has closed the engine")
            self._aborter.join(30)

    def _break(self, cause: str) -> None:
        with self._breaking:
            if self._broken.done():
                return
            self._broken.set_result(cause)
            for connection in self._connections:
                connection.close(cause)
            self._aborter.start()

    def _abort(self) -> None:
        for process in self._processes:
            process.kill()
        if self._collectives is not None:
            self._collectives.abort()
        for process in self._processes:
            process.wait()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
