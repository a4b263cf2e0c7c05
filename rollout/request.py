"""The handle of a submitted prompt."""

import asyncio
import logging
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rollout.engine.loop import Loop
from rollout.engine.sequence import Sequence
from rollout.inputs import InputProcessor
from rollout.outputs import to_rollout
from rollout.results import Rollout
from rollout.stream import Feed, Stream
from rollout.threads import SafeFuture

_log = logging.getLogger("rollout")


class Request(SafeFuture[list[Rollout]]):
    """A future of one prompt's rollouts, in order of sample index. It can be awaited.

    Callbacks run on the engine's thread, so keep them short.
    """

    def __init__(
        self, checked: Sequence, inputs: InputProcessor, loop: Loop[Any], engine: object
    ) -> None:
        super().__init__()
        self._loop, self._prompt = loop, checked.prompt
        self._collector = _Collector(self, checked, inputs, engine)
        loop.submit(self._collector.samples).add_done_callback(self._collector.submitted)

    def abort(self) -> None:
        """Ends the unfinished samples with "abort". The result keeps their output so far."""
        self._loop.abort(self._collector.samples)

    def cancel(self) -> bool:
        """Like `abort`, but discards the output. Cancelling an awaiting task calls this."""
        self.abort()
        return super().cancel()

    def stream(self) -> Stream:
        """Iterates, with `for` or `async for`, over each sample's tokens from its first on."""
        collector = self._collector
        self._loop.post(lambda batcher: batcher.stream(collector.samples))
        vocabulary, detokenizer = collector.vocabulary, None
        if vocabulary.tokenizer is not None:
            detokenizer = partial(vocabulary.detokenizer, self._prompt)
        return Stream(collector.feed, detokenizer, self._loop.require_other_thread)

    def add_done_callback(self, fn: Callable[["Request"], object]) -> None:
        # `asyncio.wait` takes this for one of its own futures, which call back on the event loop.
        is_asyncios = getattr(fn, "__module__", None) == "asyncio.tasks"
        event_loop = asyncio.get_running_loop() if is_asyncios else None
        super().add_done_callback(_Callback(fn, event_loop, self._loop))

    def remove_done_callback(self, fn: Callable[["Request"], object]) -> int:
        """As on a future of asyncio's. Returns how many were removed."""
        with self._condition:
            before: list[Any] = vars(self)["_done_callbacks"]
            self._done_callbacks = [each for each in before if each.call != fn]
            return len(before) - len(self._done_callbacks)

    def __await__(self) -> Generator[Any, None, list[Rollout]]:
        self.wait(0)  # Raises in a forked process.
        return asyncio.wrap_future(self).__await__()


@dataclass(frozen=True)
class _Callback:
    call: Callable[[Any], object]
    event_loop: asyncio.AbstractEventLoop | None
    engine_loop: Loop[Any] = field(repr=False)

    def __call__(self, request: object) -> None:
        if self.event_loop is not None:
            with suppress(RuntimeError):  # That loop has closed.
                self.event_loop.call_soon_threadsafe(self.call, request)
            return
        try:
            self.call(request)
        except BaseException:  # Even `sys.exit()` must not reach the engine's thread.
            if not self.engine_loop.commands.is_current:
                raise
            _log.exception("a request's callback failed")


class _Collector:
    """Listens to a request's samples, and settles the request when the last one is over."""

    def __init__(
        self, request: Request, checked: Sequence, inputs: InputProcessor, engine: object
    ) -> None:
        self._pending: tuple[Request, object] | None = (request, engine)  # Keeps the engine alive.
        self.vocabulary = inputs.vocabulary
        self.feed = Feed()
        self.samples = inputs.samples(checked, self, awaited=False)
        self._left = len(self.samples)

    def submitted(self, outcome: Any) -> None:
        """The engine may have closed or broken down before it took the samples."""
        if error := outcome.exception():
            self._settle(error, [])

    def progressed(self, sequence: Sequence) -> None:
        reason = None if sequence.ending is None else sequence.ending.reason
        if len(news := sequence.output.take_news()) or reason:
            self.feed.append(sequence.sample_index, news, reason)

    def ended(self, sequence: Sequence) -> None:
        self.progressed(sequence)
        self._left -= 1
        if self._left == 0:
            try:
                rollouts = [to_rollout(sample, 0, self.vocabulary) for sample in self.samples]
            except Exception as error:
                self._settle(error, [])
            else:
                self._settle(None, rollouts)

    def failed(self, sequence: Sequence, error: BaseException) -> None:
        self._settle(error, [])

    def _settle(self, error: BaseException | None, rollouts: list[Rollout]) -> None:
        if self._pending is not None:
            (request, _), self._pending, self.samples = self._pending, None, []
            self.feed.end(error)
            is_the_callers = request.done() and not request.cancelled()
            if not is_the_callers and request.set_running_or_notify_cancel():
                request.set_exception(error) if error else request.set_result(rollouts)
