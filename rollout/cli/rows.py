"""Reads rows from JSON Lines or a JSON array, one at a time, however the file was saved."""

import codecs
import io
import itertools
import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

from rollout.chat.template import ChatOptions
from rollout.errors import RequestError
from rollout.prompts import Vocabulary, is_chat

_CHUNK = 1 << 16
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"),
)  # fmt: skip
_BLANK = " \t\n\ufeff\x1a"  # Files that were joined have a byte-order mark at each seam.
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Row:
    line: int  # Where it starts, from 1.
    value: Any = None
    size: int = 0  # In characters.
    fault: str | None = None  # Why it has no value.
    ends_input: bool = False  # Whether that fault keeps the rest from being read.
    index: int = 0
    unit: str = "line"  # What `line` counts: a table has rows.

    @property
    def place(self) -> str:
        return f"{self.unit} {self.line}"

    @property
    def fields(self) -> dict[str, Any]:
        if self.fault is not None:
            raise RequestError(self.fault)
        if not isinstance(self.value, dict):
            shown = json.dumps(self.value)[:40]
            raise RequestError(f'a row must be an object such as {{"prompt": ...}}, not {shown}')
        return self.value

    def field(self, name: str, flag: str) -> Any:
        if name not in self.fields:
            names = ", ".join(map(repr, self.fields)) or "no field"
            raise RequestError(f"the row has {names} but not {name!r}; {flag} names another")
        return self.fields[name]

    def prompt_ids(self, field: str, vocabulary: Vocabulary) -> list[int]:
        prompt, chat = self.field(field, "--prompt-field"), self.chat_options(field)
        return list(
            vocabulary.prompt_ids(prompt, "the prompt", ChatOptions.checked(**chat)).tolist()
        )

    def chat_options(self, prompt_field: str) -> dict[str, Any]:
        options = {
            name: self.fields.get(name) or None for name in ("tools", "chat_template_kwargs")
        }
        if not is_chat(self.fields.get(prompt_field)):
            if any(options.values()):
                message = (
                    "a row's tools and chat_template_kwargs are unused if its prompt is no chat"
                )
                warnings.warn(message, stacklevel=1)
            return dict.fromkeys(options)
        return {name: self.parsed(name) for name in options}

    def parsed(self, name: str) -> Any:
        """An optional field, which tables often hold as JSON text."""
        value = self.fields.get(name) or None
        try:
            return json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{name} is text, but not JSON: {error}") from error


def read_rows(source: io.BufferedReader) -> Iterator[Row]:
    """A row that cannot be read comes with its fault."""
    start = source.peek(4)
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), "utf-8")
    if encoding == "utf-8" and 0 in start[:2]:
        encoding = "utf-16-le" if start[0] else "utf-16-be"
    text, line, index = io.TextIOWrapper(source, encoding, "surrogateescape"), 1, 0
    try:
        while (first := text.read(1)) and first in _BLANK:
            line += first == "\n"
        for row in _Array(text, line).rows() if first == "[" else _lines(first, text, line):
            yield replace(row, index=index)
            line, index = row.line + 1, index + 1
    except UnicodeError:
        fault = f"here or further on, the input is not valid {encoding}"
        yield Row(line, fault=fault, ends_input=True, index=index)
    finally:
        if not source.closed:
            text.detach()  # Or it would close the source, which is the caller's.


def _lines(first: str, text: IO[str], start: int) -> Iterator[Row]:
    for number, line in enumerate(itertools.chain([first + text.readline()], text), start):
        if line := line.replace("\ufeff", " ", line.startswith("\ufeff")).rstrip(_BLANK):
            try:
                check_decoded(line)
                yield Row(number, json.loads(line, object_pairs_hook=distinct_fields), len(line))
            except (ValueError, RecursionError) as error:
                yield Row(number, fault=_fault(error))


class _Array:
    """Holds only the part of the file that the next item is in."""

    def __init__(self, text: IO[str], line: int) -> None:
        self._text, self._line, self._held, self._at = text, line, "", 0
        self._decoder = json.JSONDecoder(object_pairs_hook=distinct_fields)

    def rows(self) -> Iterator[Row]:
        try:
            while self._next_mark() != "]":
                yield self._row()
                if (mark := self._next_mark()) not in (",", "]"):
                    raise ValueError("an item of the array must be followed by , or ]")
                self._pass(self._at + (mark == ","))
            self._pass(self._at + 1)
            if self._next_mark():
                raise ValueError("there is more after the array's end")
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError):
                self._pass(error.pos)
            yield Row(self._line, fault=_fault(error, in_array=True), ends_input=True)

    def _row(self) -> Row:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._held, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._held) - 16 or error.msg.startswith("Unterminated")
                if not (is_cut and self._read_more()):
                    raise
            else:
                if end < len(self._held) or not self._read_more():  # A number may go on.
                    check_decoded(self._held[self._at : end])
                    row = Row(self._line, value, end - self._at)
                    self._pass(end)
                    return row

    def _next_mark(self) -> str:
        """Passes over white space, and returns the next character or at the end nothing."""
        while self._at < len(self._held) or self._read_more():
            if (mark := self._held[self._at]) not in _BLANK:
                return mark
            self._pass(self._at + 1)
        return ""

    def _pass(self, end: int) -> None:
        self._line += self._held.count("\n", self._at, end)
        self._at = end

    def _read_more(self) -> bool:
        if more := self._text.read(max(_CHUNK, len(self._held) - self._at)):
            self._held, self._at = self._held[self._at :] + more, 0
        return bool(more)


def distinct_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the field {max(fields, key=names.count)!r} is there twice")
    return fields


def check_decoded(text: str) -> None:
    if found := _UNDECODED.search(text):
        raise ValueError(f"the byte {ord(found[0]) & 0xFF:#x} is not UTF-8; save the file as UTF-8")


def _fault(error: Exception, *, in_array: bool = False) -> str:
    if isinstance(error, json.JSONDecodeError):
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        if in_array:
            return f"not valid JSON: {cause}"
        return f"not valid JSON at column {error.colno}: {cause}; a line holds one whole row"
    return "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
