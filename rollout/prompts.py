"""Turns the prompts that callers pass into checked token ids."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollout.errors import RequestError

Prompt: TypeAlias = str | Sequence[int] | NDArray[Any] | Tensor | Sequence[Mapping[str, Any]]
"""Token ids, a string or chat messages."""


def as_batch(prompts: object, name: str) -> list[Any]:
    """A string, a conversation or a flat run of ids is a batch of one."""
    if isinstance(prompts, str):
        return [prompts]
    if isinstance(prompts, Tensor):
        prompts = prompts.detach().cpu()
    is_scalar = getattr(prompts, "ndim", None) == 0
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | bytes | set) or is_scalar:
        raise RequestError(f"{name} must be a list, not {type(prompts).__name__}")
    items = list(prompts)
    if items and (isinstance(items[0], Mapping | Number) or getattr(items[0], "ndim", None) == 0):
        return [items]
    return items


@dataclass(frozen=True)
class Vocabulary:
    size: int
    tokenizer: Any

    def prompt_ids(self, prompt: object, name: str) -> NDArray[np.int32]:
        if isinstance(prompt, str):
            prompt = self._encode(prompt, name, special_tokens=True) if prompt else []
        elif isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            # The template writes any BOS itself.
            prompt = self._encode(self._render(prompt, name), name, special_tokens=False)
        if len(ids := self.checked_ids(prompt, name)) == 0:
            raise RequestError(f"{name} is empty; it needs at least one token")
        return ids

    def completion_ids(self, completion: object, name: str) -> NDArray[np.int32]:
        if isinstance(completion, str):
            completion = self._encode(completion, name, special_tokens=False)
        return self.checked_ids(completion, name)

    def checked_ids(self, given: object, name: str) -> NDArray[np.int32]:
        try:
            ids = np.asarray(given.tolist() if isinstance(given, Tensor) else given)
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

    def text(self, ids: list[int]) -> str | None:
        return None if self.tokenizer is None else self._decode(ids, special_tokens=False)

    def text_with_special_tokens(self, ids: list[int]) -> str:
        return self._decode(ids, special_tokens=True)

    def require_tokenizer(self, what: str) -> None:
        if self.tokenizer is None:
            raise RequestError(f"{what} needs a tokenizer: pass tokenizer= to Engine, or use ids")

    def _decode(self, ids: list[int], *, special_tokens: bool) -> str:
        return str(
            self.tokenizer.decode(
                ids, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False
            )
        )

    def _encode(self, text: str, name: str, *, special_tokens: bool) -> list[int]:
        self.require_tokenizer(f"{name} is text, which")
        try:
            ids: list[int] = self.tokenizer.encode(text, add_special_tokens=special_tokens)
        except (TypeError, ValueError) as error:
            raise RequestError(f"{name} could not be tokenised: {error}") from error
        bos = self.tokenizer.bos_token
        if special_tokens and bos and text.startswith(bos):  # Already templated: add no second one.
            return self._encode(text, name, special_tokens=False)
        return ids

    def _render(self, messages: Sequence[Any], name: str) -> str:
        self.require_tokenizer(f"{name} is chat messages, which")
        if not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise RequestError(
                f'{name}: each chat message must be a dict with a "role"; ids go in a plain list'
            )
        if not all("content" in each or "tool_calls" in each for each in messages):
            raise RequestError(f'{name}: each chat message must have "content" or "tool_calls"')
        try:
            render = self.tokenizer.apply_chat_template
            return str(render(list(messages), tokenize=False, add_generation_prompt=True))
        except Exception as error:  # A template may raise anything.
            raise RequestError(f"{name}: the chat template failed: {error}") from error
