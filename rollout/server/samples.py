"""Sampling and scoring for every dialect. No sample outlives its call."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from rollout import (
    Delta,
    Engine,
    EngineStateError,
    Request,
    RequestError,
    Rollout,
    RolloutError,
    SamplingParams,
    Score,
)
from rollout.sampling.params import GRAMMAR_FIELDS
from rollout.server.settings import LOGPROBS_MODES, Settings
from rollout.server.updates import Updates
from rollout.server.wire import Http

_MOST_SAMPLES = 4096
_MOST_LISTED = 1 << 24  # Each sample has its own copy of its settings' ids and strings.
_MOST_SCORING = 64  # Each holds a thread while it runs.


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    params: SamplingParams
    name: str  # To abort it by.
    priority: int  # The lowest runs first.


def check_size(samples: int, listed: int) -> None:
    """Of one call. `listed` counts the entries of all its samples' biases and stops."""
    if samples > _MOST_SAMPLES:
        raise RequestError(f"n and the prompts make {samples} samples, over {_MOST_SAMPLES}")
    if listed > _MOST_LISTED:
        raise RequestError(
            f"the samples' biases, stops and listed ids make {listed} entries, over {_MOST_LISTED}"
        )


class Samples:
    def __init__(self, engine: Engine, updates: Updates, settings: Settings) -> None:
        self._engine, self._updates = engine, updates
        self.logprob_mode = LOGPROBS_MODES[settings.logprobs_mode]
        self._calls: dict[asyncio.Task[None], list[tuple[str, Request]]] = {}
        self._scorers = ThreadPoolExecutor(_MOST_SCORING, "rollout-scorer")

    async def start(self, http: Http, prompts: Sequence[Prompt]) -> list[Request]:
        """A request for each sample, prompt by prompt, so that each has its result as it ends."""
        if self._updates.failure is not None:
            raise EngineStateError(self._updates.failure)
        named = await asyncio.to_thread(self._submit, prompts)
        requests = [request for _, request in named]
        watch = asyncio.create_task(_abort_when_over(http, requests))
        self._calls[watch] = named
        watch.add_done_callback(self._calls.pop)
        return requests

    async def score(
        self, sequences: list[list[int]], start: int, params: SamplingParams, *, tempered: bool
    ) -> list[Score]:
        """The tokens after index `start` of each, with the tables that `params` asks for."""
        scoring = self._scorers.submit(
            self._engine.logprob,
            [each[: start + 1] for each in sequences],
            [each[start + 1 :] for each in sequences],
            temperature=params.temperature if tempered else 1,
            top_logprobs=params.top_logprobs,
            logprob_token_ids=params.logprob_token_ids,
            adapter=params.adapter,
        )
        return await asyncio.wrap_future(scoring)

    def is_filtered(self, params: SamplingParams) -> bool:
        """If not, the mask of each token would list nearly the whole vocabulary."""
        has_grammar = any(getattr(params, name) is not None for name in GRAMMAR_FIELDS)
        has_top_k = 0 < (params.top_k or 0) < self._engine.vocab_size
        is_cut = params.top_p < 1 or params.min_p > 0 or params.temperature == 0
        return has_grammar or has_top_k or is_cut

    def abort(self, names: Collection[str]) -> None:
        for named in self._calls.values():
            _abort([request for name, request in named if name in names])

    def close(self) -> None:
        self._scorers.shutdown(wait=False, cancel_futures=True)

    def _submit(self, prompts: Sequence[Prompt]) -> list[tuple[str, Request]]:
        named: list[tuple[str, Request]] = []
        try:
            for prompt in prompts:
                # Not the engine's own stream of seeds, which the servers behind a router share.
                seed = secrets.randbits(53) if prompt.params.seed is None else prompt.params.seed
                for index in range(prompt.params.n):
                    single = replace(prompt.params, n=1, seed=seed, first_sample=index)
                    request = self._engine.submit(prompt.ids, single, priority=prompt.priority)
                    named.append((prompt.name, request))
        except BaseException:
            _abort([request for _, request in named])
            raise
        return named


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
