"""Checks a caller's prompts and settings, makes jobs of them, and reads the jobs' results."""

import threading
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout.engine.scheduling.sequence import Sequence
from rollout.engine.task import Job, Listener, Task
from rollout.errors import RequestError
from rollout.prompts import Vocabulary
from rollout.results import Rollout, Score
from rollout.sampling.noise import nth_seed
from rollout.sampling.params import SamplingParams, ScoringParams
from rollout.sampling.sampler import Draw
from rollout.sampling.stop import StopStrings


@dataclass(frozen=True)
class Order:
    """One prompt and its settings, checked."""

    index: int
    prompt: NDArray[np.int32]
    params: SamplingParams


class Jobs:
    def __init__(
        self, vocabulary: Vocabulary, end_ids: Iterable[int], max_length: int, seed: int
    ) -> None:
        self.vocabulary = vocabulary
        self._end_ids = tuple(each for each in end_ids if 0 <= each < vocabulary.size)
        self.max_length = max_length
        self._seed = seed
        self._seeds_taken = 0
        self._seed_lock = threading.Lock()

    def orders(self, prompts: list[Any], params: object) -> list[Order]:
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(prompts)
        if not isinstance(params, list | tuple):
            kind = type(params).__name__
            raise RequestError(f"params must be a SamplingParams or a list of them, not {kind}")
        if len(params) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(params)} params")
        orders: list[Order] = []
        read: dict[int, NDArray[np.int32]] = {}  # Trainers repeat a prompt once for each sample.
        for index, (prompt, settings) in enumerate(zip(prompts, params, strict=True)):
            if id(prompt) not in read:
                read[id(prompt)] = self.vocabulary.prompt_ids(prompt, f"prompt {index}")
            orders.append(self._order(index, read[id(prompt)], settings))
        _warn_of_repeats(orders)
        return orders

    def samples(self, order: Order, listener: Listener, *, blocks: bool) -> list[Job]:
        """Takes a seed if the order has none, so call it only once nothing can be refused."""
        params, prompt = order.params, order.prompt
        seed = self._next_seed() if params.seed is None else params.seed
        stop_ids = (*params.stop_token_ids, *(() if params.ignore_eos else self._end_ids))
        decode = self.vocabulary.text_with_special_tokens
        stop_text = StopStrings(params.stop, decode) if params.stop else None
        room = self.max_length - len(prompt)
        return [
            Sequence(
                Task(Draw(params, seed, index, stop_ids, len(prompt)), listener, blocks),
                prompt,
                max_tokens=min(params.max_tokens or room, room),
                min_tokens=params.min_tokens,
                stop_ids=stop_ids,
                stop_text=stop_text,
            )
            for index in range(params.first_sample, params.first_sample + params.n)
        ]

    def scorings(
        self, prompts: list[Any], completions: list[Any], params: ScoringParams, listener: Listener
    ) -> list[Job]:
        if len(prompts) != len(completions):
            raise RequestError(
                f"there are {len(prompts)} prompts but {len(completions)} completions"
            )
        self._check_top_logprobs(params.top_logprobs)
        jobs = []
        for index, pair in enumerate(zip(prompts, completions, strict=True)):
            prompt = self.vocabulary.prompt_ids(pair[0], f"prompt {index}")
            given = self.vocabulary.completion_ids(pair[1], f"completion {index}")
            if len(prompt) + len(given) > self.max_length:
                raise RequestError(
                    f"prompt {index} and its completion have {len(prompt) + len(given)} tokens, "
                    f"over max_model_len={self.max_length}"
                )
            jobs.append(Sequence(Task(params, listener, blocks=True), prompt, given=given))
        return jobs

    def rollout(self, job: Job, prompt_index: int) -> Rollout:
        draw, ending, tokens = job.task.settings, job.ending, job.output.tokens.tolist()
        assert isinstance(draw, Draw)
        assert ending is not None
        return Rollout(
            prompt_ids=job.prompt.tolist(),
            token_ids=tokens,
            logprobs=job.output.logprobs.tolist(),
            versions=job.output.versions.tolist(),
            text=self.vocabulary.text(tokens),
            finish_reason=ending.reason,
            stop_reason=ending.stop,
            error=ending.error,
            prompt_index=prompt_index,
            sample_index=draw.sample_index,
            seed=draw.seed,
            cached_tokens=job.cached_tokens or 0,
            **_top(job),
        )

    def _order(self, index: int, ids: NDArray[np.int32], params: object) -> Order:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"params {index} is a {type(params).__name__}, not a SamplingParams")
        if len(ids) >= self.max_length:
            raise RequestError(
                f"prompt {index} has {len(ids)} tokens, which leaves no room to generate within "
                f"max_model_len={self.max_length}"
            )
        if params.stop_token_ids:
            self.vocabulary.checked_ids(params.stop_token_ids, "stop_token_ids")
        if params.stop:
            self.vocabulary.require_tokenizer("a stop string")
        self._check_top_logprobs(params.top_logprobs)
        return Order(index, ids, params)

    def _check_top_logprobs(self, count: int) -> None:
        if count > self.vocabulary.size:
            size = self.vocabulary.size
            raise RequestError(f"top_logprobs={count} exceeds the vocabulary of {size}")

    def _next_seed(self) -> int:
        with self._seed_lock:
            self._seeds_taken += 1
            return nth_seed(self._seed, self._seeds_taken)


def score(job: Job, idle_version: int) -> Score:
    """`idle_version` stands in for an empty completion, which is never run."""
    params, versions = job.task.settings, job.output.versions
    assert isinstance(params, ScoringParams)
    return Score(
        logprobs=job.output.logprobs.tolist(),
        version=int(versions[0]) if len(versions) else idle_version,
        entropy=job.task.entropy if params.entropy else None,
        **_top(job),
    )


def _top(job: Job) -> dict[str, Any]:
    task, tokens = job.task, len(job.output.tokens)
    if not (count := task.top_count):
        return {"top_ids": None, "top_logprobs": None}
    return {
        "top_ids": np.array(task.top_ids[:tokens], np.int32).reshape(tokens, count),
        "top_logprobs": np.array(task.top_logprobs[:tokens], np.float32).reshape(tokens, count),
    }


def _warn_of_repeats(orders: list[Order]) -> None:
    first_with: dict[tuple[bytes, int, int], int] = {}
    for order in orders:
        params, prompt = order.params, order.prompt.tobytes()
        if params.seed is None or params.temperature == 0:
            continue
        for sample in range(params.first_sample, params.first_sample + params.n):
            first = first_with.setdefault((prompt, params.seed, sample), order.index)
            if first != order.index:
                warnings.warn(
                    f"prompts {first} and {order.index} have the same ids, seed and sample index, "
                    "so they draw the same noise; use n=, or vary seed or first_sample",
                    stacklevel=4,
                )
                return
