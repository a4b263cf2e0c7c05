"""The ranks of one engine, as one of them sees the others. Most engines have a TP group of one."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from subprocess import Popen
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from rollout.engine.parallel.collectives import Collectives, connect
from rollout.errors import EngineStateError
from rollout.threads import SafeFuture, in_background

if TYPE_CHECKING:
    from rollout.rpc.connections import Connections

T = TypeVar("T")


class TPGroup:
    """Rank 0 has a connection to every other rank, and makes calls on them. Once a rank is lost or
    fails in a call, the group is broken for good: every wait ends, and every call raises."""

    def __init__(
        self, connections: "Connections | None" = None, processes: Sequence[Popen[bytes]] = ()
    ) -> None:
        """`processes` end with the TP group."""
        self.rank, self.size = (connections.rank, connections.size) if connections else (0, 1)
        self._connections, self._processes = connections, processes
        self._collectives: Collectives | None = None
        self._broken = connections.cause if connections else SafeFuture[str]()
        self._is_in_call = False
        self._aborter = threading.Thread(target=self._abort, name="rollout-abort", daemon=True)
        if connections:
            connections.reader.start()
            self._aborter.start()

    def check(self) -> None:
        if self._broken.done():
            raise EngineStateError(f"the TP group is broken, as {self._broken.result()}")

    def when_broken(self, callback: Callable[[], object]) -> None:
        self._broken.add_done_callback(lambda _: callback())

    def send(self, message: object) -> None:
        """From rank 0 to all the others, or from one of them to rank 0."""
        self.check()
        if self._connections:
            self._connections.send(message)

    def receive(self, kind: type[T]) -> list[T]:
        """One message from each rank that `send` reaches."""
        with self.guarded():
            messages = self._connections.receive() if self._connections else []
            return [each.read(kind) for each in messages]

    def serve(self, *methods: Callable[..., object]) -> None:
        """Takes rank 0's `collective_rpc` calls of these methods, until one raises."""
        from rollout.rpc.service import Service  # Loads msgspec.

        service = Service(*methods)
        while self._connections:
            service.dispatch(*self._connections.receive())

    def decided(self, kind: type[T], decide: Callable[[], T]) -> T:
        """What rank 0 decides."""
        if self.rank:
            return self.receive(kind)[0]
        self.send(decision := decide())
        return decision

    @contextmanager
    def collective_rpc_async(self, method: str, /, **arguments: object) -> Iterator[None]:
        """Has the other ranks run the body too. If it fails anywhere, the TP group is broken."""
        with self.guarded():
            if self.rank == 0 and self._connections:
                if self._is_in_call:  # Ctrl-C can strike where `with` has no handler yet.
                    raise EngineStateError("an earlier call was interrupted")
                self._is_in_call = True
                self.send({"op": method, **arguments})
            yield
            self._is_in_call = False

    @contextmanager
    def collective_rpc(self, method: str, /, **arguments: object) -> Iterator[None]:
        """The same, but it waits until they have."""
        with self.collective_rpc_async(method, **arguments):
            yield
            if self.rank == 0:
                self.receive(type(None))
            else:
                self.send(None)

    def all_agree(self, is_so: bool) -> bool:
        """Every rank calls it, and gets the same answer."""
        if self.rank:
            self.send(is_so)
        return self.decided(bool, lambda: all([is_so, *self.receive(bool)]))

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Any exception breaks the TP group."""
        try:
            yield
        except BaseException as error:
            if not self._connections:
                raise
            is_ours = not self._broken.wait(0.5)  # If another rank is to blame, it says so.
            self._connections.close(f"rank {self.rank} failed with {type(error).__name__}: {error}")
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
        self._collectives.all_gather(_bytes(columns.contiguous()), _bytes(every))
        return every.transpose(0, 1).reshape(len(columns), -1)

    def close(self) -> None:
        """Drop every graph first."""
        if self._connections:
            if self._connections.reader.is_alive():  # Never so in a forked child.
                self._connections.close(f"rank {self.rank} has closed the engine")
                self._connections.reader.join(30)  # What was sent must go out before an exit.
            self._aborter.join(30)

    def _abort(self) -> None:
        self._broken.wait()
        for process in self._processes:
            process.kill()
        if self._collectives is not None:
            self._collectives.abort()
        for process in self._processes:
            process.wait()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
