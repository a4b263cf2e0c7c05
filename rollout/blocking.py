"""Runs jobs for a caller that waits for them."""

import sys
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from tqdm import tqdm

from rollout.engine.loop import Loop
from rollout.engine.sequence import Output
from rollout.engine.task import Job


class BlockingCall:
    """Listens to its jobs. Their results are read on the caller's thread, not the engine's."""

    def __init__(self, loop: Loop[Any]) -> None:
        self._loop = loop
        self._events: SimpleQueue[Job | BaseException] = SimpleQueue()

    def progressed(self, job: Job, news: Output) -> None:
        """Nobody follows these jobs."""

    def ended(self, job: Job) -> None:
        self._events.put(job)

    def failed(self, job: Job, error: BaseException) -> None:
        self._events.put(error)

    def run(self, jobs: list[Job], on_end: Callable[[Job], None], progress: bool | None) -> None:
        """If the wait ends in any exception, Ctrl-C included, the jobs are aborted."""
        if progress is None:
            progress = sys.stderr is not None and sys.stderr.isatty()
        try:
            self._loop.submit(jobs).result()
            for _ in tqdm(jobs, unit="rollout", leave=False) if progress else jobs:
                if isinstance(event := self._events.get(), BaseException):
                    raise event
                on_end(event)
        except BaseException:
            self._loop.abort(jobs)
            raise
