"""The settings of a sampling or scoring request."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from rollout import checks
from rollout.errors import RequestError

_LEAST_TEMPERATURE = 1e-20  # Logits divided by less could overflow float32.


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
        stop, stop_token_ids: The token that stops a rollout stays in it.
        ignore_eos: Treats the model's end ids as ordinary tokens.
        logprob_mode: `tempered` is the softmax at the temperature over the whole vocabulary, `raw`
            is the same at temperature 1, and `filtered` is the distribution really sampled.
        top_logprobs: Also reports this many likeliest ids at each position.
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
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprob_mode: Literal["tempered", "raw", "filtered"] = "tempered"
    top_logprobs: int = 0

    def __post_init__(self) -> None:
        checks.choice("logprob_mode", self.logprob_mode, ("tempered", "raw", "filtered"))
        stop_ids = _items(self.stop_token_ids)
        self.__dict__.update(
            n=checks.integer("n", self.n, 1),
            first_sample=checks.integer("first_sample", self.first_sample, 0),
            seed=None if self.seed is None else checks.integer("seed", self.seed),
            max_tokens=(
                None
                if self.max_tokens is None
                else checks.integer("max_tokens", self.max_tokens, 1)
            ),
            min_tokens=checks.integer("min_tokens", self.min_tokens, 0),
            temperature=_temperature(self.temperature),
            top_k=0 if self.top_k is None else max(0, checks.integer("top_k", self.top_k, -1)),
            top_p=checks.number("top_p", self.top_p, 0, 1),
            min_p=checks.number("min_p", self.min_p, 0, 1),
            stop=_items(self.stop),
            stop_token_ids=tuple(checks.integer("a stop token id", each, 0) for each in stop_ids),
            ignore_eos=checks.flag("ignore_eos", self.ignore_eos),
            top_logprobs=checks.integer("top_logprobs", self.top_logprobs, 0),
        )
        if self.top_p == 0:
            raise RequestError("top_p must be above 0; for greedy sampling set temperature=0")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}")
        for string in self.stop:
            if not isinstance(string, str) or not string:
                raise RequestError(
                    f"stop holds non-empty strings, not {string!r}; ids go in stop_token_ids"
                )


@dataclass(frozen=True)
class ScoringParams:
    temperature: float = 1.0
    top_logprobs: int = 0
    entropy: bool = False

    def __post_init__(self) -> None:
        self.__dict__.update(
            temperature=_temperature(self.temperature),
            top_logprobs=checks.integer("top_logprobs", self.top_logprobs, 0),
            entropy=checks.flag("entropy", self.entropy),
        )


def _temperature(value: object) -> float:
    temperature = checks.number("temperature", value, 0, 1 / _LEAST_TEMPERATURE)
    if 0 < temperature < _LEAST_TEMPERATURE:
        raise RequestError(f"temperature {value!r} is too small to divide by; 0 is greedy")
    return temperature


def _items(value: object) -> tuple[object, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
