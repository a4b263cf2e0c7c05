"""The pool's record of one sequence, from which any replica can go on with it."""

import time
from dataclasses import dataclass

from rollout.engine.sequence import Sequence
from rollout.pool.handle import ReplicaHandle
from rollout.pool.messages import Piece, Work


@dataclass(eq=False)
class RoutedRequest:
    sequence: Sequence
    replica: ReplicaHandle | None = None
    charge: int = 0  # Its part of that replica's load.
    is_aborted: bool = False
    deaths: int = 0  # Of replicas that were running it.
    batch_limit: int | None = None  # For a suspect: the most that its replica may hold.
    key: int = 0

    def tokens_left(self) -> int:
        sequence = self.sequence
        if sequence.completion is not None:
            return len(sequence.completion)
        return sequence.max_tokens - len(sequence.output)

    def work(self) -> Work:
        return Work(self.key, *(getattr(self.sequence, name) for name in Work._fields[1:]))

    def take(self, piece: Piece) -> None:
        self.sequence.output.extend(piece.output)
        if self.sequence.cached_tokens is None:
            self.sequence.cached_tokens = piece.cached_tokens
        if (theirs := piece.clock) is not None:
            own, shift = self.sequence.clock, time.monotonic() - theirs.ended
            own.started, own.first_token = (each + shift for each in theirs.moments()[1:3])
            own.preemptions = theirs.preemptions
