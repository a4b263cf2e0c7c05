"""Turns the prompts that callers pass into checked token ids."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import cached_property, partial
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollout import checks, limits
from rollout.chat.messages import is_message
from rollout.chat.template import ChatOptions, ChatTemplate
from rollout.errors import RequestError
from rollout.sampling.detokenizer import Detokenizer, TokenBytes

Prompt: TypeAlias = (
    str | Sequence[int] | NDArray[Any] | Tensor | Mapping[str, Any] | Sequence[Mapping[str, Any]]
)
"""Token ids, a string, chat messages, or what a tokenizer returned."""

_NO_OPTIONS = ChatOptions()
_MOST_IDS = 1 << 24  # Where no model's length bounds a list of them.
# A long text's tokens are counted in pieces. A cut between two adds no more than so many.
_PIECE_CHARACTERS, _CUT_TOKENS = 1 << 16, 64


def as_batch(prompts: object, name: str) -> list[Any]:
    """A string, a conversation or a flat run of ids is a batch of one."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Mapping) and "input_ids" in prompts:
        return _encoded_rows(prompts, name)
    if isinstance(prompts, Tensor):
        prompts = prompts.detach().cpu()
    is_scalar = getattr(prompts, "ndim", None) == 0
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | bytes | set) or is_scalar:
        raise RequestError(f"{name} must be a list, not {type(prompts).__name__}")
    if isinstance(prompts, Sequence | np.ndarray | Tensor) and _is_one_prompt(prompts):
        return [prompts]
    items = list(checks.items(name, iter(prompts), limits.SAMPLES_PER_CALL))
    return [items] if _is_one_prompt(items) else items


def is_chat(prompt: object) -> bool:
    is_list = isinstance(prompt, Sequence) or getattr(prompt, "ndim", None) == 1
    return is_list and any(is_message(first) for first in prompt[:1])  # type: ignore[index]


def _is_one_prompt(items: Any) -> bool:
    return any(isinstance(checks.plain(each), Number) or is_message(each) for each in items[:1])


def _encoded_rows(encoding: Mapping[str, Any], name: str) -> list[Any]:
    """The rows of a `BatchEncoding`, without their padding."""
    if media := [key for key in encoding if str(key).startswith(("pixel", "image", "audio"))]:
        raise RequestError(f"{name} has {media[0]}; only text is supported")
    rows = as_batch(encoding["input_ids"], f"input_ids of {name}")
    if (masks := encoding.get("attention_mask")) is None:
        return rows
    try:
        pairs = zip(rows, as_batch(masks, f"attention_mask of {name}"), strict=True)
        return [_array(row)[_array(mask).astype(bool)] for row, mask in pairs]
    except (ValueError, TypeError, IndexError) as error:
        raise RequestError(f"the attention_mask of {name} does not fit its input_ids") from error


def _array(given: Any) -> NDArray[Any]:
    if isinstance(given, list | tuple) and given and isinstance(given[0], Tensor):
        given = [checks.plain(each) for each in given]  # NumPy cannot read a GPU's.
    return np.asarray(given.tolist() if isinstance(given, Tensor) else given)


class Vocabulary:
    """A model's ids, and its tokenizer if it has one. Any thread may call it."""

    def __init__(self, size: int, tokenizer: Any, max_length: int = _MOST_IDS) -> None:
        self.size, self.tokenizer, self._max_length = size, tokenizer, max_length
        self.text_bytes = TokenBytes(tokenizer, special_tokens=False)
        self._special_bytes = TokenBytes(tokenizer, special_tokens=True)

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def prompt_ids(
        self, prompt: Any, name: str, chat: ChatOptions = _NO_OPTIONS
    ) -> NDArray[np.int32]:
        if is_chat(prompt):
            self.require_tokenizer(f"{name} is chat messages, which")
            prompt = self.template.ids(prompt, chat, name, partial(self._check_length, name))
        elif any(chat):
            raise RequestError(
                f"tools and chat_template_kwargs need chat messages, and {name} is none"
            )
        elif isinstance(prompt, str):
            prompt = self._encode(prompt, name, special_tokens=True) if prompt else []
        if len(ids := self.checked_ids(prompt, name)) == 0:
            raise RequestError(f"{name} is empty; it needs at least one token")
        return ids

    def whole_ids(self, text: Any, name: str, chat: ChatOptions) -> NDArray[np.int32]:
        """Of a prompt that nothing is to follow, so a chat has no generation prompt."""
        if is_chat(text):
            chat = chat._replace(variables={"add_generation_prompt": False, **chat.variables})
        return self.prompt_ids(text, name, chat)

    def completion_ids(self, completion: object, name: str) -> NDArray[np.int32]:
        if isinstance(completion, str):
            completion = self._encode(completion, name, special_tokens=False)
        return self.checked_ids(completion, name)

    def checked_ids(self, given: object, name: str) -> NDArray[np.int32]:
        if isinstance(given, Mapping) and "input_ids" in given:
            if len(rows := _encoded_rows(given, name)) != 1:
                raise RequestError(f"{name} must be one row of input_ids, not {len(rows)}")
            given = rows[0]
        if isinstance(given, Sized) and getattr(given, "ndim", None) != 0:
            checks.within(name, len(given), _MOST_IDS, "ids")
        try:
            ids = _array(given)
        except (ValueError, TypeError, RuntimeError) as error:
            raise RequestError(f"{name} is not a flat list of token ids: {error}") from error
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise RequestError(
                f"{name} must be a flat list of integer token ids, "
                f"not {type(given).__name__} of {ids.dtype} with shape {list(ids.shape)}"
            )
        if len(outside := np.flatnonzero((ids < 0) | (ids >= self.size))):
            raise RequestError(
                f"{name} has id {ids[outside[0]]} at index {outside[0]}, "
                f"outside the vocabulary of {self.size}"
            )
        return ids.astype(np.int32)

    def single_id(self, token: str | int, name: str) -> int:
        """The id of one token, given as that id or as its text."""
        ids = self.completion_ids(token if isinstance(token, str) else [token], name)
        if len(ids) != 1:
            raise RequestError(
                f"{name} has {token!r}, which is {len(ids)} tokens to this tokenizer; "
                "give the text or the id of a single one"
            )
        return int(ids[0])

    def detokenizer(self, prompt: Any, *, special_tokens: bool = False) -> Detokenizer:
        return Detokenizer(self._all_bytes if special_tokens else self.text_bytes, prompt)

    def require_tokenizer(self, what: str) -> None:
        if self.tokenizer is None:
            raise RequestError(f"{what} needs a tokenizer: pass tokenizer= to Engine, or use ids")

    def _all_bytes(self, token: int) -> bytes:
        """Only a special token is looked up twice."""
        return self.text_bytes(token) or self._special_bytes(token)

    def _encode(self, text: str, name: str, *, special_tokens: bool) -> list[int]:
        self.require_tokenizer(f"{name} is text, which")
        text = checks.text(name, text, limits.TEXT_CHARACTERS)
        bos = self.tokenizer.bos_token
        is_templated = bos and text.startswith(bos)  # Then it needs no second one.
        try:
            self._check_length(name, len(text), lambda: text)
            adds = special_tokens and not is_templated
            ids: list[int] = self.tokenizer.encode(text, add_special_tokens=adds)
        except RequestError:
            raise
        except Exception as error:
            raise RequestError(f"{name} could not be tokenised: {error}") from error
        return ids

    def _check_length(self, name: str, characters: int, render: Callable[[], str]) -> None:
        """Refuses a text far past the model's length before it is tokenised whole, which takes
        hundreds of bytes for each character."""
        if characters <= max(4 * self._max_length, _PIECE_CHARACTERS):
            return
        text, tokens = render(), 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            tokens += len(self.tokenizer.encode(piece, add_special_tokens=False)) - _CUT_TOKENS
            if tokens > self._max_length:
                raise RequestError(
                    f"{name} has {len(text):,} characters, and its first {start + len(piece):,} "
                    f"already have more tokens than max_model_len={self._max_length}"
                )
