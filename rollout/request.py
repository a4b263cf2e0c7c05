"""The handle of a submitted prompt."""

import asyncio
from collections.abc import Callable, Generator
from concurrent.futures import Future
from functools import partial
from typing import Any

from rollout.engine.loop import Loop
from rollout.engine.scheduling.sequence import Output
from rollout.engine.task import Job
from rollout.jobs import Jobs, Order
from rollout.results import Rollout
from rollout.sampling.draw import Draw
from rollout.stream import Feed, Stream


class Request(Future[list[Rollout]]):
    """A future of one prompt's rollouts, in order of sample index. It can be awaited.

    Callbacks run on the engine's thread, so keep them short.
    """

    def __init__(self, order: Order, jobs: Jobs, loop: Loop, engine: object) -> None:
        super().__init__()
        self._loop, self._prompt = loop, order.prompt
        self._collector = collector = _Collector(self, order, jobs, engine)
        added = loop.post(lambda core: core.add(collector.samples))
        if added.done():
            added.result()  # Raises if the engine is closed.

    def abort(self) -> None:
        """Ends the unfinished samples with "abort". The result keeps their output so far."""
        collector = self._collector
        self._loop.post(lambda core: core.batcher.abort(collector.samples))

    def cancel(self) -> bool:
        """Like `abort`, but discards the output. Cancelling an awaiting task calls this."""
        self.abort()
        return super().cancel()

    def stream(self) -> Stream:
        """Iterates, with `for` or `async for`, over each sample's tokens from its first on."""
        collector = self._collector
        self._loop.post(lambda core: core.batcher.follow(collector.samples))
        vocabulary, detokenizer = collector.jobs.vocabulary, None
        if vocabulary.tokenizer is not None:
            detokenizer = partial(vocabulary.detokenizer, self._prompt)
        return Stream(collector.feed, detokenizer, self._loop.require_other_thread)

    def __await__(self) -> Generator[Any, None, list[Rollout]]:
        return asyncio.wrap_future(self).__await__()


class _Collector:
    """Listens to a request's samples, and settles the request when the last one is over."""

    def __init__(self, request: Request, order: Order, jobs: Jobs, engine: object) -> None:
        self._pending: tuple[Request, object] | None = (request, engine)  # Keeps the engine alive.
        self.jobs = jobs
        self.feed = Feed()
        self.samples = jobs.samples(order, self, blocks=False)
        self._left = len(self.samples)

    def progressed(self, job: Job, news: Output) -> None:
        assert isinstance(job.task.settings, Draw)
        reason = None if job.ending is None else job.ending.reason
        self.feed.append(job.task.settings.sample_index, news, reason)

    def ended(self, job: Job) -> None:
        self.progressed(job, job.output.after(job.task.streamed or 0))
        self._left -= 1
        if self._left == 0:
            try:
                rollouts = [self.jobs.rollout(sample, 0) for sample in self.samples]
            except Exception as error:
                self.failed(job, error)
            else:
                self._settle(None, lambda request: request.set_result(rollouts))

    def failed(self, job: Job, error: BaseException) -> None:
        self._settle(error, lambda request: request.set_exception(error))

    def _settle(self, error: BaseException | None, resolve: Callable[[Request], None]) -> None:
        if self._pending is not None:
            (request, _), self._pending, self.samples = self._pending, None, []
            self.feed.end(error)
            if request.set_running_or_notify_cancel():
                resolve(request)
