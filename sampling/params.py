"""The settings of a sampling or scoring request."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rollout import checks, limits
from rollout.errors import RequestError
from rollout.sampling.schema import schema_text

# Within these limits no logit can overflow float32.
_LEAST_TEMPERATURE = 1e-20
_MOST_ADDED = 1e9
_MOST_FACTOR = 1e3

_LOGPROB_MODES = ("tempered", "raw", "filtered")
GRAMMAR_FIELDS = ("json_schema", "regex", "choices")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample one prompt. Nothing is taken from the checkpoint but its end ids.

    Attributes:
        n, first_sample: Draws the sample indexes `first_sample` to `first_sample + n - 1`.
        seed: `None` takes the next seed of the engine's own stream.
        max_tokens: `None` goes on until a stop, or the engine's `max_model_len`.
        min_tokens: No stop id is drawn, and no stop string counts, among the first so many tokens.
        temperature: 0 is greedy.
        top_k, top_p, min_p: Filters, applied in this order after the temperature.
        logit_bias: Added to these ids' logits before anything else. -inf bans an id.
        repetition_penalty: Shrinks the logit of each id in the prompt or the output by this factor.
        presence_penalty, frequency_penalty: Taken from the logit of each id in the output: once,
            and once for each time that it is there.
        json_schema, regex, choices: At most one. The output must match it before it may stop.
        thinking_budget: After this many tokens of reasoning, its closing token is forced.
        thinking_tokens: The opening and the closing token, each as its text or its id. With None
            for the first, the reasoning begins with the output.
        stop, stop_token_ids: The token that stops a rollout stays in it.
        ignore_eos: Treats the model's end ids as ordinary tokens.
        logprob_mode: `tempered` is the softmax at the temperature over the whole vocabulary, `raw`
            is the same at temperature 1, and `filtered` is the distribution really sampled.
        top_logprobs: Also reports this many likeliest ids at each position.
        logprob_token_ids: Also reports these ids' logprobs at each position.
        return_mask: Also reports the ids that could have been drawn at each position.
        return_experts: Also reports the experts that each token went to, the prompt's included.
        adapter: The name of a loaded adapter to sample with. None is the base model.
    """

    n: int = 1
    first_sample: int = 0
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 1.0
    top_k: int | None = 0
    top_p: float = 1.0
    min_p: float = 0.0
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    json_schema: Mapping[str, Any] | str | type | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    thinking_budget: int | None = None
    thinking_tokens: tuple[str | int | None, str | int] = ("<think>", "</think>")
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprob_mode: Literal["tempered", "raw", "filtered"] = "tempered"
    top_logprobs: int = 0
    logprob_token_ids: Sequence[int] = ()
    return_mask: bool = False
    return_experts: bool = False
    adapter: str | None = None

    def __post_init__(self) -> None:
        _store(
            self,
            n=checks.integer("n", self.n, 1),
            first_sample=checks.integer("first_sample", self.first_sample, 0),
            seed=_optional_integer("seed", self.seed),
            max_tokens=_optional_integer("max_tokens", self.max_tokens, 1),
            min_tokens=checks.integer("min_tokens", self.min_tokens, 0),
            temperature=_temperature(self.temperature),
            top_k=max(0, _optional_integer("top_k", self.top_k, -1) or 0),
            top_p=checks.number("top_p", self.top_p, 0, 1),
            min_p=checks.number("min_p", self.min_p, 0, 1),
            logit_bias=checked_biases(self.logit_bias),
            repetition_penalty=checks.number(
                "repetition_penalty", self.repetition_penalty, 1 / _MOST_FACTOR, _MOST_FACTOR
            ),
            presence_penalty=_added("presence_penalty", self.presence_penalty),
            frequency_penalty=_added("frequency_penalty", self.frequency_penalty),
            json_schema=None if self.json_schema is None else schema_text(self.json_schema),
            regex=_optional_text("regex", self.regex, limits.REGEX_CHARACTERS),
            choices=None if self.choices is None else _choices(self.choices),
            thinking_budget=_optional_integer("thinking_budget", self.thinking_budget, 0),
            thinking_tokens=_thinking_tokens(self.thinking_tokens),
            stop=_strings("stop", self.stop, limits.STOP_STRINGS, limits.STOP_STRING_CHARACTERS),
            stop_token_ids=_ids("stop_token_ids", self.stop_token_ids, limits.STOP_IDS),
            logprob_mode=checks.choice("logprob_mode", self.logprob_mode, _LOGPROB_MODES),
            ignore_eos=checks.flag("ignore_eos", self.ignore_eos),
            top_logprobs=checks.integer("top_logprobs", self.top_logprobs, 0),
            logprob_token_ids=_ids("logprob_token_ids", self.logprob_token_ids, limits.LISTED_IDS),
            adapter=_optional_text("adapter", self.adapter, limits.TEXT_CHARACTERS),
            return_mask=checks.flag("return_mask", self.return_mask),
            return_experts=checks.flag("return_experts", self.return_experts),
        )
        checks.within("n", self.n, limits.SAMPLES_PER_PROMPT, "samples")
        if self.top_p == 0:
            raise RequestError("top_p must be above 0; for greedy sampling set temperature=0")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}")
        _check_grammar(self)
        if self.return_mask and self.logprob_mode == "filtered" and _moves_logits(self):
            warnings.warn(
                "penalties and logit_bias change logits in a way that no mask records, so "
                "train.logprob will not reproduce these filtered logprobs",
                stacklevel=3,
            )


@dataclass(frozen=True, kw_only=True)
class ScoringParams(SamplingParams):
    """Scoring reads the temperature, the adapter and what is to be reported."""

    entropy: bool = False
    # In place of `logprob_token_ids`: one completion's [tokens, ids].
    ids_by_position: NDArray[np.int32] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        _store(self, entropy=checks.flag("entropy", self.entropy))


def chosen_count(params: SamplingParams) -> int:
    """How many chosen ids' logprobs each position reports."""
    table = params.ids_by_position if isinstance(params, ScoringParams) else None
    return len(params.logprob_token_ids) if table is None else int(table.shape[1])


def has_penalty(params: SamplingParams) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    )


def _store(params: object, **checked: object) -> None:
    """Going through `__dict__` would give the garbage collector one more object per request."""
    for name, value in checked.items():
        object.__setattr__(params, name, value)


def _moves_logits(params: SamplingParams) -> bool:
    biases = (params.logit_bias or {}).values()
    return has_penalty(params) or any(bias not in (0, -math.inf) for bias in biases)


def _check_grammar(params: SamplingParams) -> None:
    names = [n for n in GRAMMAR_FIELDS if getattr(params, n) is not None]
    if len(names) > 1:
        raise RequestError(f"{' and '.join(names)} are both set; an output follows one grammar")
    if names and params.min_tokens:
        raise RequestError(f"{names[0]} decides where the output may stop, so drop min_tokens")


def _temperature(value: object) -> float:
    temperature = checks.number("temperature", value, 0, 1 / _LEAST_TEMPERATURE)
    if 0 < temperature < _LEAST_TEMPERATURE:
        raise RequestError(f"temperature {temperature} is too small to divide by; 0 is greedy")
    return temperature


def _optional_integer(name: str, value: object, least: int | None = None) -> int | None:
    return None if value is None else checks.integer(name, value, least)


def _optional_text(name: str, value: object, most: int) -> str | None:
    return None if value is None else checks.text(name, value, most)


def _added(name: str, value: object) -> float:
    return checks.number(name, value, -_MOST_ADDED, _MOST_ADDED)


def checked_biases(value: object) -> dict[int, float] | None:
    """An id may come as a string, as it does from JSON."""
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise RequestError(f"logit_bias must map token ids to numbers, not {checks.shown(value)}")
    checks.within("logit_bias", len(value), limits.LISTED_IDS, "ids")
    biases = {}
    for key, bias in value.items():
        is_spelled = isinstance(key, str) and key.isdecimal() and len(key) < 20
        token = checks.integer("an id in logit_bias", int(key) if is_spelled else key, 0)
        is_ban = isinstance(bias := checks.plain(bias), float) and bias == -math.inf
        biases[token] = -math.inf if is_ban else _added(f"logit_bias[{token}]", bias)
    return biases or None


def _thinking_tokens(value: object) -> tuple[object, ...]:
    name = "thinking_tokens"
    tokens = [checks.plain(each) for each in checks.items(name, value, 2)]
    if len(tokens) != 2 or tokens[1] is None:
        raise RequestError(f"{name} must be (opening, closing), not {checks.shown(value)}")
    return tuple(
        checks.text(name, each, limits.STOP_STRING_CHARACTERS)
        if isinstance(each, str)
        else _optional_integer(f"an id in {name}", each, 0)
        for each in tokens
    )


def _choices(value: object) -> tuple[str, ...]:
    if not (choices := _strings("choices", value, limits.CHOICES, limits.GRAMMAR_CHARACTERS)):
        raise RequestError("choices is empty; it needs at least one string")
    checks.within("choices", sum(map(len, choices)), limits.GRAMMAR_CHARACTERS, "characters")
    return choices


def _strings(name: str, value: object, most: int, longest: int) -> tuple[str, ...]:
    for string in (strings := checks.items(name, value, most)):
        if not isinstance(string, str) or not string:
            advice = "; ids go in stop_token_ids" * (name == "stop")
            raise RequestError(
                f"{name} holds non-empty strings, not {checks.shown(string)}{advice}"
            )
    return tuple(checks.text(f"a string in {name}", each, longest) for each in strings)


def _ids(name: str, value: object, most: int) -> tuple[int, ...]:
    one = f"an id in {name}"
    return tuple(checks.integer(one, each, 0) for each in checks.items(name, value, most))
