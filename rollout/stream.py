"""A request's tokens as they come."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from rollout.engine.sequence import FinishReason, Output
from rollout.results import Delta
from rollout.sampling.detokenizer import Detokenizer
from rollout.threads import SafeFuture


class Feed:
    """A log that the engine's thread appends to, and any number of streams read."""

    def __init__(self) -> None:
        self.items: list[tuple[int, Output, FinishReason | None]] = []
        self.error: BaseException | None = None
        self._is_over = False
        self._lock = threading.Lock()
        self._waiters: list[Callable[[], object]] = []

    def append(self, sample_index: int, news: Output, finish_reason: FinishReason | None) -> None:
        self.items.append((sample_index, news, finish_reason))
        self._wake()

    def end(self, error: BaseException | None) -> None:
        self.error, self._is_over = error, True
        self._wake()

    def has_news(self, count: int) -> bool:
        """Whether the log has more than `count` items, or is over."""
        return len(self.items) > count or self._is_over

    def on_news(self, count: int, wake: Callable[[], object]) -> None:
        """Calls `wake` once, from any thread, as soon as it `has_news`."""
        with self._lock:
            if not self.has_news(count):
                self._waiters.append(wake)
                return
        wake()

    def _wake(self) -> None:
        with self._lock:
            waiters, self._waiters = self._waiters, []
        for wake in waiters:
            wake()


def _wake_task(news: asyncio.Event, event_loop: asyncio.AbstractEventLoop) -> None:
    with suppress(RuntimeError):  # That loop has closed.
        event_loop.call_soon_threadsafe(news.set)


class Stream:
    """An iterator of `Delta`, for `for` and for `async for`."""

    def __init__(
        self,
        feed: Feed,
        detokenizer: Callable[[], Detokenizer] | None,
        before_wait: Callable[[], None],
    ) -> None:
        self._feed = feed
        self._before_wait = before_wait
        self._read = 0
        self._texts = None if detokenizer is None else defaultdict[int, Detokenizer](detokenizer)

    def __iter__(self) -> "Stream":
        return self

    def __aiter__(self) -> "Stream":
        return self

    def __next__(self) -> Delta:
        while not self._feed.has_news(self._read):
            self._before_wait()
            news: SafeFuture[None] = SafeFuture()
            self._feed.on_news(self._read, partial(news.set_result, None))
            news.result()
        return self._take(StopIteration)

    async def __anext__(self) -> Delta:
        while not self._feed.has_news(self._read):
            self._before_wait()
            news = asyncio.Event()
            self._feed.on_news(self._read, partial(_wake_task, news, asyncio.get_running_loop()))
            await news.wait()
        return self._take(StopAsyncIteration)

    def _take(self, end: type[Exception]) -> Delta:
        if self._read == len(self._feed.items):
            raise self._feed.error or end
        sample_index, news, finish_reason = self._feed.items[self._read]
        self._read += 1
        tokens, text = news["token_ids"].tolist(), None
        if self._texts is not None:
            text = self._texts[sample_index].add(tokens, final=finish_reason is not None)
        return Delta(
            sample_index=sample_index,
            token_ids=tokens,
            logprobs=news["logprobs"].tolist(),
            versions=news["versions"].tolist(),
            text=text,
            finish_reason=finish_reason,
        )
