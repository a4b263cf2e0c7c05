"""Checks a caller's prompts and settings, and makes sequences of them."""

import threading
import warnings
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollout import checks, limits
from rollout.chat.template import ChatOptions
from rollout.engine.adapters import Adapters
from rollout.engine.sequence import Listener, Sequence
from rollout.errors import RequestError
from rollout.prompts import Vocabulary
from rollout.sampling.grammar import Grammars
from rollout.sampling.noise import nth_seed
from rollout.sampling.params import SamplingParams, ScoringParams, checked_biases
from rollout.sampling.stop import StopStrings
from rollout.sampling.thinking import Thinking

ChosenIds: TypeAlias = Iterable[int] | Iterable[Any]
"""`logprob_token_ids`: ids for every position, or for each completion an array of [tokens, ids]."""


class InputProcessor:
    """Any thread may call it."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        end_ids: Iterable[int],
        max_length: int,
        seed: int,
        adapters: Adapters,
        *,
        has_experts: bool,
        has_scalar_head: bool,
        vocab_limit: int | None,
    ) -> None:
        self.vocabulary = vocabulary
        self.end_ids = frozenset(each for each in end_ids if 0 <= each < vocabulary.size)
        self._grammars = Grammars(
            vocabulary.tokenizer, vocabulary.text_bytes, vocabulary.size, vocab_limit
        )
        self.max_length, self._adapters = max_length, adapters
        self._seed, self._has_experts = seed, has_experts
        self.has_scalar_head, self._seeds_taken = has_scalar_head, 0
        self._seed_lock = threading.Lock()

    def check(self, prompts: list[Any], params: object, chat: ChatOptions) -> list[Sequence]:
        """Returns a sequence for each prompt, which `samples` copies. It takes no seed."""
        require_head(self.has_scalar_head, wants_scalar=False, owner="engine")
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
        resolved: dict[int, dict[str, Any]] = {}
        checked = []
        for index, (prompt, settings) in enumerate(zip(prompts, params, strict=True)):
            if not isinstance(settings, SamplingParams):
                kind = type(settings).__name__
                raise RequestError(f"params {index} is a {kind}, not a SamplingParams")
            if id(prompt) not in read:
                read[id(prompt)] = self._prompt(prompt, _name("prompt", index, len(prompts)), chat)
            if id(settings) not in resolved:
                resolved[id(settings)] = self._resolved(settings)
            checked.append(Sequence(read[id(prompt)], settings, **resolved[id(settings)]))
        _warn_of_repeats(checked)
        return checked

    def samples(self, checked: Sequence, listener: Listener, *, awaited: bool) -> list[Sequence]:
        """Takes a seed if the settings have none, so call it only once nothing can be refused."""
        params = checked.params
        seed = self._next_seed() if params.seed is None else params.seed
        indexes = range(params.first_sample, params.first_sample + params.n)
        return [self.sample(checked, seed, index, listener, awaited=awaited) for index in indexes]

    def sample(
        self, checked: Sequence, seed: int, index: int, listener: Listener, *, awaited: bool
    ) -> Sequence:
        params, room = checked.params, self.max_length - len(checked.prompt)
        sample = replace(checked, seed=seed, sample_index=index, is_awaited=awaited)
        sample.listener, sample.max_tokens = listener, min(params.max_tokens or room, room)
        if params.stop:
            detokenizer = self.vocabulary.detokenizer(sample.prompt, special_tokens=True)
            sample.stop_strings = StopStrings(params.stop, detokenizer, params.min_tokens)
        return sample

    def scorings(
        self,
        prompts: list[Any],
        completions: list[Any],
        params: ScoringParams,
        chat: ChatOptions,
        listener: Listener,
        by_position: list[Any] | None = None,
    ) -> list[Sequence]:
        if len(prompts) != len(completions):
            raise RequestError(
                f"there are {len(prompts)} prompts but {len(completions)} completions"
            )
        check_reports(params, self.vocabulary)
        sequences, adapter = [], self._adapters.find(params.adapter)
        for index, pair in enumerate(zip(prompts, completions, strict=True)):
            name = _name("prompt", index, len(prompts))
            prompt = self.vocabulary.prompt_ids(pair[0], name, chat)
            given = self.vocabulary.completion_ids(pair[1], name.replace("prompt", "completion"))
            if len(prompt) + len(given) > self.max_length:
                raise RequestError(
                    f"{name} and its completion have {len(prompt) + len(given)} tokens, "
                    f"over max_model_len={self.max_length}"
                )
            sequences.append(Sequence(prompt, params, given, is_awaited=True, adapter=adapter))
            sequences[-1].listener = listener
        if by_position is not None:
            counts = [len(each.token_ids()) - len(each.prompt) for each in sequences]
            tables = checked_ids_by_position(by_position, counts, self.vocabulary)
            for sequence, table in zip(sequences, tables, strict=True):
                sequence.params = replace(params, ids_by_position=table)
        return sequences

    def valuings(
        self,
        prompts: list[Any],
        completions: list[Any] | None,
        params: ScoringParams,
        chat: ChatOptions,
        listener: Listener,
    ) -> list[Sequence]:
        """Each scores one more token than it was given, so that the last one is computed too."""
        require_head(self.has_scalar_head, wants_scalar=True, owner="engine")
        if completions is None:
            prompts = [
                self.vocabulary.whole_ids(each, _name("prompt", index, len(prompts)), chat)
                for index, each in enumerate(prompts)
            ]
            completions, chat = [[]] * len(prompts), ChatOptions()
        sequences = self.scorings(prompts, completions, params, chat, listener)
        for index, each in enumerate(sequences):
            if len(ids := each.token_ids()) == self.max_length:
                raise RequestError(
                    f"{_name('prompt', index, len(prompts))} and its completion have {len(ids)} "
                    f"tokens, which leaves no room for the reward within max_model_len={len(ids)}"
                )
            each.completion = np.append(ids[len(each.prompt) :], np.int32(0))
        return sequences

    def _prompt(self, prompt: object, name: str, chat: ChatOptions) -> NDArray[np.int32]:
        if len(ids := self.vocabulary.prompt_ids(prompt, name, chat)) >= self.max_length:
            raise RequestError(
                f"{name} has {len(ids)} tokens, which leaves no room to generate within "
                f"max_model_len={self.max_length}"
            )
        return ids

    def _resolved(self, params: SamplingParams) -> dict[str, Any]:
        """The fields of a `Sequence` that follow from its settings alone."""
        vocabulary, thinking = self.vocabulary, None
        check_reports(params, vocabulary)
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
        stop_ids = frozenset[int]() if params.ignore_eos else self.end_ids
        stop_ids = stop_ids.union(params.stop_token_ids) if params.stop_token_ids else stop_ids
        if (grammar := self._grammars.of(params)) and not stop_ids:
            raise RequestError(
                "an output that follows a grammar ends with a stop id, and there is none: "
                "drop ignore_eos, or set stop_token_ids"
            )
        return {
            "stop_ids": stop_ids,
            "logit_bias": bias,  # A copy, as the caller could change the dict.
            "thinking": thinking,
            "grammar": grammar,
            "adapter": self._adapters.find(params.adapter),
        }

    def _thinking(self, budget: int, opening: str | int | None, closing: str | int) -> Thinking:
        """A turn starts after the template's generation prompt, or without one after an end id."""
        first = None if opening is None else self.vocabulary.single_id(opening, "thinking_tokens")
        last = self.vocabulary.single_id(closing, "thinking_tokens")
        header = self.vocabulary.template.generation_prompt
        header = list(takewhile(lambda token: token not in (first, last), header))
        runs = [header] if header else [[each] for each in self.end_ids if each != first]
        return Thinking(budget, first, last, tuple(map(tuple, runs)))

    @property
    def seed_stream(self) -> tuple[int, int]:
        """The engine's seed, and how many seeds have been taken from its stream."""
        with self._seed_lock:
            return self._seed, self._seeds_taken

    @seed_stream.setter
    def seed_stream(self, state: tuple[int, int]) -> None:
        with self._seed_lock:
            self._seed, self._seeds_taken = state

    def _next_seed(self) -> int:
        with self._seed_lock:
            self._seeds_taken += 1
            return nth_seed(self._seed, self._seeds_taken)


def require_head(has_scalar_head: bool, *, wants_scalar: bool, owner: str) -> None:
    if has_scalar_head and not wants_scalar:
        raise RequestError(f"a reward or value model has no logprobs: call {owner}.value")
    if wants_scalar and not has_scalar_head:
        raise RequestError(
            f"{owner}.value needs a reward or value model: one for sequence or token "
            "classification, with num_labels=1"
        )


def check_reports(params: SamplingParams, vocabulary: Vocabulary) -> None:
    if (count := params.top_logprobs) > vocabulary.size:
        raise RequestError(f"top_logprobs={count} exceeds the vocabulary of {vocabulary.size}")
    if params.logprob_token_ids:
        vocabulary.checked_ids(params.logprob_token_ids, "logprob_token_ids")


def split_chosen_ids(given: ChosenIds) -> tuple[tuple[int, ...], list[Any] | None]:
    """Returns the ids for every position, and the arrays by position. Neither is checked yet."""
    items = checks.items("logprob_token_ids", given, limits.LISTED_IDS)
    is_nested = any(isinstance(x, list | tuple) or getattr(x, "ndim", 0) for x in items[:1])
    return ((), list(items)) if is_nested else (items, None)


def checked_ids_by_position(
    given: list[Any], counts: list[int], vocabulary: Vocabulary
) -> list[NDArray[np.int32]]:
    """`counts` are the completions' lengths."""
    if len(given) != len(counts):
        raise RequestError(
            f"there are {len(counts)} completions but {len(given)} arrays of logprob_token_ids"
        )
    tables = []
    for index, (each, count) in enumerate(zip(given, counts, strict=True)):
        name = _name("logprob_token_ids", index, len(given))
        try:
            table = np.asarray(each.detach().cpu() if isinstance(each, Tensor) else each)
        except (ValueError, TypeError, RuntimeError) as error:
            raise RequestError(f"{name} must have equally many ids at each position") from error
        table = table.reshape(0, 0) if table.shape == (0,) else table
        if table.ndim != 2 or len(table) != count or (count and not table.size):
            raise RequestError(
                f"{name} must have the shape [{count}, ids], with a row for each token of the "
                f"completion, not {list(table.shape)}"
            )
        checks.within(name, table.shape[1], limits.LISTED_IDS, "ids at a position")
        tables.append(vocabulary.checked_ids(table.ravel(), name).reshape(table.shape))
    return tables


def _name(kind: str, index: int, count: int) -> str:
    return f"the {kind}" if count == 1 else f"{kind} {index}"


def _warn_of_repeats(checked: list[Sequence]) -> None:
    first_with: dict[tuple[bytes, int, int], int] = {}
    for index, sequence in enumerate(checked):
        params = sequence.params
        if params.seed is None or params.temperature == 0:
            continue
        prompt = sequence.prompt.tobytes()
        for sample in range(params.first_sample, params.first_sample + params.n):
            first = first_with.setdefault((prompt, params.seed, sample), index)
            if first != index:
                warnings.warn(
                    f"prompts {first} and {index} have the same ids, seed and sample index, "
                    "so they draw the same noise; use n=, or vary seed or first_sample",
                    stacklevel=4,
                )
                return
