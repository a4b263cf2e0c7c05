"""Turns ids into text, one at a time. All text goes through here: results, streams, stop strings
and the tokens beside logprobs. So they agree, and none depends on where its tokens were cut."""

import codecs
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4  # Bytes, and so tokens.


class TokenBytes:
    """The bytes that each id adds to a text. Any thread may call it."""

    def __init__(self, tokenizer: Any, *, special_tokens: bool) -> None:
        self._tokenizer, self._special_tokens = tokenizer, special_tokens
        self._known: dict[int, bytes] = {}

    def __call__(self, token: int) -> bytes:
        if (known := self._known.get(token)) is None:
            known = self._known[token] = self._spell(token) if token <= self._last_id else b""
        return known

    @cached_property
    def _last_id(self) -> int:
        """A model's head may have more rows."""
        return int(max(self._tokenizer.get_vocab().values()))

    @cached_property
    def _preceding(self) -> tuple[list[int], int]:
        """Some ids and their text's length. SentencePiece drops the space of a text's first token,
        so each token is decoded after these."""
        ids = self._tokenizer.encode("a", add_special_tokens=False)
        return ids, len(self._decode(ids))

    @cached_property
    def _byte_level(self) -> dict[str, int]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        return {character: byte for byte, character in bytes_to_unicode().items()}

    def _spell(self, token: int) -> bytes:
        before, length = self._preceding
        if _REPLACEMENT not in (text := self._decode([*before, token])[length:]):
            return text.encode()
        # The token has a part of a character, which only the vocabulary can tell.
        piece = self._tokenizer.convert_ids_to_tokens(token)
        if byte := re.fullmatch("<0x(..)>", piece):
            return bytes.fromhex(byte[1])
        if set(piece) <= self._byte_level.keys():
            return bytes(self._byte_level[each] for each in piece)
        mistral = getattr(getattr(self._tokenizer, "tokenizer", None), "instruct_tokenizer", None)
        if mistral and hasattr(mistral.tokenizer, "id_to_byte_piece"):
            return bytes(mistral.tokenizer.id_to_byte_piece(token))
        return text.encode()

    def _decode(self, ids: list[int]) -> str:
        skips = not self._special_tokens
        decode = self._tokenizer.decode
        return str(decode(ids, skip_special_tokens=skips, clean_up_tokenization_spaces=False))


class Detokenizer:
    """The text that an output adds to its prompt. A character belongs to the token that ends it."""

    def __init__(self, token_bytes: Callable[[int], bytes], prompt: Sequence[int] | Any) -> None:
        self.token_bytes = token_bytes
        tail = b"".join(token_bytes(int(each)) for each in prompt[-_LONGEST_CHARACTER:])
        self._unfinished = tail[codecs.utf_8_decode(tail, "replace")[1] :]
        self._began_in_prompt = bool(self._unfinished)

    def add(self, tokens: Iterable[int], *, final: bool = False) -> str:
        """With `final`, a character that is cut short comes as U+FFFD."""
        text, self._unfinished, self._began_in_prompt = self._after(tokens, final)
        return text

    def peek(self, tokens: Iterable[int], *, final: bool = False) -> str:
        """What `add` would return."""
        return self._after(tokens, final)[0]

    def _after(self, tokens: Iterable[int], final: bool) -> tuple[str, bytes, bool]:
        data = self._unfinished + b"".join(map(self.token_bytes, tokens))
        text, used = codecs.utf_8_decode(data, "replace", final)
        if self._began_in_prompt:  # A character that the output leaves unfinished is not its own.
            text = text.removeprefix(_REPLACEMENT)
        return text, data[used:], self._began_in_prompt and not used
