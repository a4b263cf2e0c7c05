"""Runs sequences for a caller that waits for them."""

import sys
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from tqdm import tqdm

from rollout.engine.loop import Loop
from rollout.engine.sequence import Sequence


class BlockingCall:
    """Listens to its sequences. Their results are read on the caller's thread, not the engine's."""

    def __init__(self, loop: Loop[Any]) -> None:
        self._loop = loop
        self._events: SimpleQueue[Sequence | BaseException] = SimpleQueue()

    def progressed(self, sequence: Sequence) -> None:
        """Nobody streams these sequences."""

    def ended(self, sequence: Sequence) -> None:
        self._events.put(sequence)

    def failed(self, sequence: Sequence, error: BaseException) -> None:
        self._events.put(error)

    def run(
        self, sequences: list[Sequence], on_end: Callable[[Sequence], None], progress: bool | None
    ) -> None:
        """If the wait ends in any exception, Ctrl-C included, the sequences are aborted."""
        if progress is None:
            progress = sys.stderr is not None and sys.stderr.isatty()
        try:
            self._loop.submit(sequences).result()
            for _ in tqdm(sequences, unit="rollout", leave=False) if progress else sequences:
                if isinstance(event := self._events.get(), BaseException):
                    raise event
                on_end(event)
        except BaseException:
            self._loop.abort(sequences)
            raise
