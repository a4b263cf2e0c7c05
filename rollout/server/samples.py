"""The samples that calls have asked for. None outlives its call."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from rollout import Delta, Engine, EngineStateError, Request, Rollout, RolloutError, SamplingParams
from rollout.server.updates import Updates
from rollout.server.wire import Http


class Samples:
    def __init__(self, engine: Engine, updates: Updates) -> None:
        self._engine, self._updates = engine, updates
        self._calls: dict[asyncio.Task[None], tuple[str, list[Request]]] = {}

    async def start(
        self, http: Http, name: str, prompts: Sequence[list[int]], params: SamplingParams
    ) -> list[Request]:
        """A request for each sample, prompt by prompt, so that each has its result as it ends."""
        if self._updates.failure is not None:
            raise EngineStateError(self._updates.failure)
        # Not the engine's own stream of seeds, which all the servers behind a router would share.
        seed = secrets.randbits(53) if params.seed is None else params.seed
        requests = await asyncio.to_thread(self._submit, prompts, replace(params, seed=seed))
        watch = asyncio.create_task(_abort_when_over(http, requests))
        self._calls[watch] = name, requests
        watch.add_done_callback(self._calls.pop)
        return requests

    def abort(self, name: str) -> None:
        for called, requests in self._calls.values():
            if called == name:
                _abort(requests)

    def _submit(self, prompts: Sequence[list[int]], params: SamplingParams) -> list[Request]:
        singles = [replace(params, n=1, first_sample=index) for index in range(params.n)]
        requests: list[Request] = []
        try:
            for prompt in prompts:
                for single in singles:
                    requests.append(self._engine.submit(prompt, single))
        except BaseException:
            _abort(requests)
            raise
        return requests


async def result(request: Request) -> Rollout:
    (rollout,) = await request
    if rollout.finish_reason == "error":
        raise RolloutError(
            f"a sample failed after {len(rollout.token_ids)} tokens: {rollout.error}"
        )
    return rollout


async def news(requests: list[Request]) -> AsyncIterator[list[tuple[int, Delta]]]:
    """Each time, the deltas that have come since the last, with their requests' indexes."""
    unread: asyncio.Queue[tuple[int, Delta | Exception]] = asyncio.Queue()

    async def follow(index: int, request: Request) -> None:
        try:
            async for delta in request.stream():
                unread.put_nowait((index, delta))
        except Exception as error:
            unread.put_nowait((index, error))

    followers = [asyncio.create_task(follow(*pair)) for pair in enumerate(requests)]
    unfinished = len(followers)  # Each ends with its request.
    while unfinished:
        deltas: list[tuple[int, Delta]] = []
        while not deltas or not unread.empty():
            index, delta = await unread.get()
            if isinstance(delta, Exception):
                raise delta
            deltas.append((index, delta))
            unfinished -= delta.finish_reason is not None
        yield deltas


async def _abort_when_over(http: Http, requests: list[Request]) -> None:
    """After the body, the next message tells that the client has left or has its whole answer."""
    await http.receive()
    _abort(requests)


def _abort(requests: list[Request]) -> None:
    for request in requests:
        if not request.done():
            request.abort()
