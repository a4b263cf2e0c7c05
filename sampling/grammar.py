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
from rollout.sampling.detokenizer import TokenBytes
from rollout.sampling.mask import bit_words
from rollout.sampling.params import GRAMMAR_FIELDS, SamplingParams
from rollout.sampling.schema import check_schema_size

_GRAMMARS_KEPT = 64
# Free whitespace would let a weak model pad for ever. A schema's "x-guidance" overrides these.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Grammar:
    def __init__(self, name: str, matcher: Any, executor: Any, vocab_size: int) -> None:
        self.name, self.vocab_size = name, vocab_size
        self._matcher = matcher  # It stays at the start, so that no sample affects another.
        self._executor = executor

    def start(self) -> Any:
        """A new llguidance `LLMatcher`."""
        return self._matcher.deep_copy()

    def masks(self, matchers: Sequence[Any]) -> NDArray[np.uint32]:
        """For matchers of any grammars, side by side: a bit for each id whose text may follow."""
        from llguidance.numpy import fill_next_token_bitmask_par

        bits = np.empty((len(matchers), bit_words(self.vocab_size + 1)), np.int32)
        fill_next_token_bitmask_par(self._executor, [(m, i) for i, m in enumerate(matchers)], bits)
        words = bits.view(np.uint32)
        words[:, -1] &= (1 << self.vocab_size % 32) - 1  # Drops llguidance's own end id.
        return words[:, : bit_words(self.vocab_size)]


class Grammars:
    """Compiles grammars for one tokenizer, and keeps the latest. Any thread may call it."""

    def __init__(
        self, tokenizer: Any, token_bytes: TokenBytes, vocab_size: int, vocab_limit: int | None
    ) -> None:
        self._tokenizer, self._token_bytes = tokenizer, token_bytes
        self._vocab_size, self._vocab_limit = vocab_size, vocab_limit or vocab_size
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
            raise RequestError(f"{name} cannot be used: {matcher_error(matcher)}")
        return Grammar(name, matcher, executor, self._vocab_size)

    def _prepare(self, name: str) -> tuple[Any, Any]:
        if not find_spec("llguidance"):
            raise RequestError(f'{name} needs llguidance: pip install "rollout-engine[grammar]"')
        if self._tokenizer is None:
            raise RequestError(f"{name} needs a tokenizer: pass tokenizer= to Engine")
        from llguidance import LLExecutor, LLTokenizer, TokenizerWrapper, hf

        with self._lock:  # This takes about a second.
            if self._prepared is None:
                try:
                    whole = hf.from_tokenizer(self._tokenizer)
                except ValueError as error:
                    raise RequestError(f"{name} cannot use this tokenizer: {error}") from error
                ours = _TextTokens(whole, self._token_bytes, self._vocab_size, self._vocab_limit)
                self._prepared = LLTokenizer(TokenizerWrapper(ours)), LLExecutor()
            return self._prepared


class _TextTokens:
    """The ids that the model can draw and that show in a rollout's text, as llguidance takes them.

    llguidance's own reading would make `<think>` a control token that no grammar can spell, and
    needs a head as long as the tokenizer. Its end id is here one past the head.
    """

    bos_token_id = None

    def __init__(self, whole: Any, token_bytes: TokenBytes, size: int, limit: int) -> None:
        def spelled(token: int) -> bytes:
            if token >= min(limit, whole.vocab_size):
                return b""
            is_marked = whole.is_special_token(token)
            return token_bytes(token) if is_marked else whole.decode_bytes([token])

        self._whole, self.eos_token_id = whole, size
        self.tokens = [*map(spelled, range(size)), b"end"]
        self.special_token_ids = [size]
        self._of_byte = {data[0]: i for i, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """The ids of text that a grammar forces. An id that cannot be drawn is spelled in bytes."""
        ids = []
        for token in self._whole.tokenize_bytes(text):
            if token < self.eos_token_id and self.tokens[token]:
                ids.append(token)
            else:
                data = self._whole.decode_bytes([token])
                ids += [self._of_byte.get(byte, self.eos_token_id) for byte in data]
        return ids


def matcher_error(matcher: Any) -> str:
    return str(matcher.get_error()).replace("<non-verbose/>", "").strip()[:1000]


def _grammar_text(name: str, source: Any) -> str:
    from llguidance import LLMatcher

    if name == "json_schema":
        check_schema_size(source)
        style: Any = _JSON_STYLE
        return LLMatcher.grammar_from_json_schema(source, defaults=style)
    if name == "regex":
        return LLMatcher.grammar_from_regex(source)
    return LLMatcher.grammar_from_lark(
        f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, source))}"
    )
