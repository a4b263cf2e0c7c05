"""Checks a caller's prompts and settings, makes jobs of them, and reads the jobs' results."""

import threading
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout import checks, limits
from rollout.chat.template import ChatOptions
from rollout.engine.adapters import Adapter, Adapters
from rollout.engine.extras import Extras
from rollout.engine.sequence import NO_TOKEN_LEFT, Sequence
from rollout.engine.task import Job, Listener, Task
from rollout.errors import RequestError
from rollout.prompts import Vocabulary
from rollout.results import Rollout, Score
from rollout.sampling.draw import Draw
from rollout.sampling.grammar import Grammar, Grammars
from rollout.sampling.grammar_state import grammar_failure
from rollout.sampling.noise import nth_seed
from rollout.sampling.params import SamplingParams, ScoringParams, checked_biases
from rollout.sampling.stop import StopStrings
from rollout.sampling.thinking import Thinking


class Rules(NamedTuple):
    """What some settings come to under this engine's vocabulary."""

    stop_ids: frozenset[int]
    logit_bias: tuple[tuple[int, float], ...]  # A copy, as the caller could change the dict.
    thinking: Thinking | None
    grammar: Grammar | None
    adapter: Adapter | None


@dataclass(frozen=True)
class Order:
    """One prompt and its settings, checked."""

    index: int
    prompt: NDArray[np.int32]
    params: SamplingParams
    rules: Rules


class Jobs:
    def __init__(
        self,
        vocabulary: Vocabulary,
        end_ids: Iterable[int],
        max_length: int,
        seed: int,
        adapters: Adapters,
        *,
        has_experts: bool,
        vocab_limit: int | None,
    ) -> None:
        self.vocabulary = vocabulary
        self._end_ids = tuple(each for each in end_ids if 0 <= each < vocabulary.size)
        self._grammars = Grammars(
            vocabulary.tokenizer, vocabulary.text_bytes, vocabulary.size, vocab_limit
        )
        self.max_length, self._adapters = max_length, adapters
        self._seed, self._has_experts = seed, has_experts
        self._seeds_taken = 0
        self._seed_lock = threading.Lock()

    def orders(self, prompts: list[Any], params: object, chat: ChatOptions) -> Iterator[Order]:
        """Checks all at once. Each order is made when it is read, as few need to be kept."""
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(prompts)
        if not isinstance(params, list | tuple):
            kind = type(params).__name__
            raise RequestError(f"params must be a SamplingParams or a list of them, not {kind}")
        if len(params) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(params)} params")
        samples = sum(each.n for each in params if isinstance(each, SamplingParams))
        checks.within("the call", samples, limits.SAMPLES_PER_CALL, "samples")
        read: dict[int, NDArray[np.int32]] = {}  # Trainers repeat a prompt once for each sample.
        rules: dict[int, Rules] = {}
        distinct: dict[Rules, Rules] = {}  # Settings mostly differ in their seeds or lengths alone.
        for index, (prompt, settings) in enumerate(zip(prompts, params, strict=True)):
            if not isinstance(settings, SamplingParams):
                kind = type(settings).__name__
                raise RequestError(f"params {index} is a {kind}, not a SamplingParams")
            if id(prompt) not in read:
                read[id(prompt)] = self._prompt(prompt, _name("prompt", index, len(prompts)), chat)
            if id(settings) not in rules:
                found = self._rules(settings)
                rules[id(settings)] = distinct.setdefault(found, found)
        ids = [read[id(prompt)] for prompt in prompts]
        _warn_of_repeats(ids, params)
        return map(Order, range(len(ids)), ids, params, [rules[id(each)] for each in params])

    def samples(self, order: Order, listener: Listener, *, blocks: bool) -> list[Job]:
        """Takes a seed if the order has none, so call it only once nothing can be refused."""
        params = order.params
        seed = self._next_seed() if params.seed is None else params.seed
        return [
            self.sample(order, seed, index, listener, blocks=blocks)
            for index in range(params.first_sample, params.first_sample + params.n)
        ]

    def sample(
        self, order: Order, seed: int, index: int, listener: Listener, *, blocks: bool
    ) -> Job:
        params, prompt = order.params, order.prompt
        stop_ids, bias, thinking, grammar, adapter = order.rules
        draw = Draw(params, seed, index, stop_ids, len(prompt), thinking, grammar, bias)
        stop_text = None
        if params.stop:
            detokenizer = self.vocabulary.detokenizer(prompt, special_tokens=True)
            stop_text = StopStrings(params.stop, detokenizer)
        room = self.max_length - len(prompt)
        return Sequence(
            Task(draw, Extras.wanted_by(params), adapter, listener, blocks),
            prompt,
            max_tokens=min(params.max_tokens or room, room),
            min_tokens=params.min_tokens,
            stop_ids=stop_ids,
            stop_text=stop_text,
            salt=adapter.salt if adapter else bytes,
        )

    def scorings(
        self,
        prompts: list[Any],
        completions: list[Any],
        params: ScoringParams,
        chat: ChatOptions,
        listener: Listener,
    ) -> list[Job]:
        if len(prompts) != len(completions):
            raise RequestError(
                f"there are {len(prompts)} prompts but {len(completions)} completions"
            )
        self._check_reports(params)
        jobs, adapter = [], self._adapters.find(params.adapter)
        for index, pair in enumerate(zip(prompts, completions, strict=True)):
            name = _name("prompt", index, len(prompts))
            prompt = self.vocabulary.prompt_ids(pair[0], name, chat)
            given = self.vocabulary.completion_ids(pair[1], name.replace("prompt", "completion"))
            if len(prompt) + len(given) > self.max_length:
                raise RequestError(
                    f"{name} and its completion have {len(prompt) + len(given)} tokens, "
                    f"over max_model_len={self.max_length}"
                )
            task = Task(params, Extras.wanted_by(params), adapter, listener, blocks=True)
            jobs.append(
                Sequence(task, prompt, given=given, salt=adapter.salt if adapter else bytes)
            )
        return jobs

    def rollout(self, job: Job, prompt_index: int) -> Rollout:
        draw, ending, tokens = job.task.settings, job.ending, job.output.tokens.tolist()
        assert isinstance(draw, Draw)
        assert ending is not None
        text, error = None, ending.error
        if self.vocabulary.tokenizer is not None:
            text = self.vocabulary.detokenizer(job.prompt).add(tokens, final=True)
        if ending == NO_TOKEN_LEFT:
            error = grammar_failure(draw, job.tokens()) or error
        return Rollout(
            prompt_ids=job.prompt.tolist(),
            token_ids=tokens,
            logprobs=job.output.logprobs.tolist(),
            versions=job.output.versions.tolist(),
            text=text,
            finish_reason=ending.reason,
            stop_reason=ending.stop,
            error=error,
            prompt_index=prompt_index,
            sample_index=draw.sample_index,
            seed=draw.seed,
            cached_tokens=job.cached_tokens or 0,
            forced=draw.thinking.forced(job.tokens(), len(job.prompt)) if draw.thinking else None,
            adapter_versions=_adapter_versions(job),
            **self._extras(job),
        )

    def score(self, job: Job, idle_version: int) -> Score:
        """`idle_version` stands in for an empty completion, which is never run."""
        versions, adapter = job.output.versions, job.task.adapter
        return Score(
            logprobs=job.output.logprobs.tolist(),
            version=int(versions[0]) if len(versions) else idle_version,
            adapter_version=(_adapter_versions(job) or [adapter.version])[0] if adapter else None,
            **self._extras(job),
        )

    def _extras(self, job: Job) -> dict[str, Any]:
        return {} if job.task.extras is None else job.task.extras.fields(self.vocabulary.size)

    def _prompt(self, prompt: object, name: str, chat: ChatOptions) -> NDArray[np.int32]:
        if len(ids := self.vocabulary.prompt_ids(prompt, name, chat)) >= self.max_length:
            raise RequestError(
                f"{name} has {len(ids)} tokens, which leaves no room to generate within "
                f"max_model_len={self.max_length}"
            )
        return ids

    def _rules(self, params: SamplingParams) -> Rules:
        vocabulary, thinking = self.vocabulary, None
        self._check_reports(params)
        if params.stop_token_ids:
            vocabulary.checked_ids(params.stop_token_ids, "stop_token_ids")
        if bias := tuple((checked_biases(params.logit_bias) or {}).items()):
            vocabulary.checked_ids([token for token, _ in bias], "logit_bias")
        if params.stop:
            vocabulary.require_tokenizer("a stop string")
        if params.return_experts and not self._has_experts:
            raise RequestError("return_experts needs a model with a mixture of experts")
        if params.thinking_budget is not None:
            thinking = self._thinking(params.thinking_budget, *params.thinking_tokens)
        stop_ids = frozenset(
            (*params.stop_token_ids, *(() if params.ignore_eos else self._end_ids))
        )
        if (grammar := self._grammars.of(params)) and not stop_ids:
            raise RequestError(
                "an output that follows a grammar ends with a stop id, and there is none: "
                "drop ignore_eos, or set stop_token_ids"
            )
        return Rules(stop_ids, bias, thinking, grammar, self._adapters.find(params.adapter))

    def _thinking(self, budget: int, opening: str | int | None, closing: str | int) -> Thinking:
        """A turn starts after the template's generation prompt, or without one after an end id."""
        first = None if opening is None else self.vocabulary.single_id(opening, "thinking_tokens")
        last = self.vocabulary.single_id(closing, "thinking_tokens")
        header = self.vocabulary.template.generation_prompt
        header = list(takewhile(lambda token: token not in (first, last), header))
        runs = [header] if header else [[each] for each in self._end_ids if each != first]
        return Thinking(budget, first, last, tuple(map(tuple, runs)))

    def _check_reports(self, params: SamplingParams | ScoringParams) -> None:
        if (count := params.top_logprobs) > (size := self.vocabulary.size):
            raise RequestError(f"top_logprobs={count} exceeds the vocabulary of {size}")
        if params.logprob_token_ids:
            self.vocabulary.checked_ids(params.logprob_token_ids, "logprob_token_ids")

    def _next_seed(self) -> int:
        with self._seed_lock:
            self._seeds_taken += 1
            return nth_seed(self._seed, self._seeds_taken)


def _adapter_versions(job: Job) -> list[int] | None:
    task = job.task
    return task.extras.adapter_versions.tolist() if task.adapter and task.extras else None


def _name(kind: str, index: int, count: int) -> str:
    return f"the {kind}" if count == 1 else f"{kind} {index}"


def _warn_of_repeats(prompts: list[NDArray[np.int32]], settings: Iterable[SamplingParams]) -> None:
    first_with: dict[tuple[bytes, int, int], int] = {}
    for index, (ids, params) in enumerate(zip(prompts, settings, strict=True)):
        if params.seed is None or params.temperature == 0:
            continue
        prompt = ids.tobytes()
        for sample in range(params.first_sample, params.first_sample + params.n):
            first = first_with.setdefault((prompt, params.seed, sample), index)
            if first != index:
                warnings.warn(
                    f"prompts {first} and {index} have the same ids, seed and sample index, "
                    "so they draw the same noise; use n=, or vary seed or first_sample",
                    stacklevel=4,
                )
                return
