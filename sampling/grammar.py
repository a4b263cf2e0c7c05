"""JSON schemas, regular expressions and choices, compiled by llguidance."""

import functools
import json
import threading
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout.errors import RequestError
from rollout.sampling.params import GRAMMAR_FIELDS, SamplingParams

_GRAMMARS_KEPT = 64
# Free whitespace would let a weak model pad for ever. A schema's "x-guidance" overrides these.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Grammar:
    def __init__(self, matcher: Any, executor: Any, end_id: int) -> None:
        self._matcher = matcher  # It stays at the start, so that no sample affects another.
        self._executor = executor
        self.end_id = end_id  # What a matcher allows where its text is complete.

    def start(self) -> Any:
        """A new llguidance `LLMatcher`."""
        return self._matcher.deep_copy()

    def allow(self, matchers: Sequence[tuple[Any, int]], bits: NDArray[np.int32]) -> None:
        """For each (matcher, line), of any grammar, sets the bits of the ids that may follow."""
        from llguidance.numpy import fill_next_token_bitmask_par

        fill_next_token_bitmask_par(self._executor, list(matchers), bits)


class Grammars:
    """Compiles grammars for one tokenizer, and keeps the latest. Any thread may call it."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lock = threading.Lock()
        self._prepared: tuple[Any, Any] | None = None
        self._compiled = functools.lru_cache(_GRAMMARS_KEPT)(self._compile)

    def of(self, params: SamplingParams) -> Grammar | None:
        for name in GRAMMAR_FIELDS:
            if (source := getattr(params, name)) is not None:
                return self._compiled(name, source)
        return None

    def _compile(self, name: str, source: Any) -> Grammar:
        tokenizer, executor = self._prepare(name)
        from llguidance import LLMatcher, LLParserLimits

        try:
            text, limits = _grammar_text(name, source), LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(tokenizer, text, log_level=0, limits=limits)
        except ValueError as error:
            raise RequestError(f"{name} cannot be used: {error}") from error
        matcher.compute_bitmask()  # Finds a grammar that no text matches, or that is too complex.
        if matcher.is_error():
            raise RequestError(f"{name} cannot be used: {matcher.get_error().strip()}")
        return Grammar(matcher, executor, tokenizer.eos_token)

    def _prepare(self, name: str) -> tuple[Any, Any]:
        if not find_spec("llguidance"):
            raise RequestError(f'{name} needs llguidance: pip install "rollout-engine[grammar]"')
        if self._tokenizer is None:
            raise RequestError(f"{name} needs a tokenizer: pass tokenizer= to Engine")
        from llguidance import LLExecutor, hf

        with self._lock:  # This takes about a second.
            if self._prepared is None:
                try:
                    tokenizer = hf.from_tokenizer(self._tokenizer, self._vocab_size)
                except ValueError as error:
                    raise RequestError(f"{name} cannot use this tokenizer: {error}") from error
                self._prepared = tokenizer, LLExecutor()
            return self._prepared


def _grammar_text(name: str, source: Any) -> str:
    from llguidance import LLMatcher

    if name == "json_schema":
        style: Any = _JSON_STYLE
        return LLMatcher.grammar_from_json_schema(source, defaults=style)
    if name == "regex":
        return LLMatcher.grammar_from_regex(source)
    choices = " | ".join(json.dumps(each, ensure_ascii=False) for each in source)
    return LLMatcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {choices}")
