"""Tells the user where the lines of an earlier run differ from what this run would have written.

A line's digest covers only the flags and some of the weights. The tokenizer, the chat template,
the config, the device and the library versions may all have changed since.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

from rollout.api import Engine
from rollout.cli import lines
from rollout.cli.rows import Row
from rollout.errors import RequestError
from rollout.prompts import Vocabulary, is_chat
from rollout.results import Rollout, Score, Value

FirstResult = Callable[[Engine, Row], Rollout | Score | Value]
"""Computes a row's first line again."""


class Audit:
    """It compares every prompt's ids, and computes the shortest row of each kind again."""

    def __init__(self, engine: Engine, prompt_field: str, first_result: FirstResult) -> None:
        self._engine, self._field, self._first_result = engine, prompt_field, first_result
        self._vocabulary = Vocabulary(engine.vocab_size, engine.tokenizer, engine.max_model_len)
        self._shortest: dict[object, tuple[Row, dict[str, Any]]] = {}
        self._findings: dict[str, str] = {}  # Each with the first input row that shows it.

    def skipped(self, row: Row) -> None:
        if _MENDED not in self._findings and self._redone(row) is not None:
            self._findings[_MENDED] = row.place

    def written(self, row: Row, line: dict[str, Any]) -> None:
        """`line` is the row's first."""
        prompt = row.fields.get(self._field)
        if "token_ids" in lines.own_result(line, row.fields):
            if line["prompt_ids"] != self._prompt_ids(row):
                self._findings.setdefault(_OTHER_PROMPT, row.place)
            elif len(line["prompt_ids"]) + len(line["token_ids"]) > self._engine.max_model_len:
                self._findings.setdefault(_OTHER_RESULT, row.place)
        kind = type(prompt), is_chat(prompt), "tools" in row.fields, line.get("finish_reason")
        if kind not in self._shortest or _size(line) < _size(self._shortest[kind][1]):
            self._shortest[kind] = row, line

    def report(self, output: str) -> None:
        for row, line in self._shortest.values() if _OTHER_PROMPT not in self._findings else ():
            if self._redone(row) != json.dumps(lines.own_result(line, row.fields)):
                self._findings.setdefault(_OTHER_RESULT, row.place)
        for finding, place in self._findings.items():
            print(
                f"warning: {output} will differ from a fresh run's, first at the input's "
                f"{place}: {finding}. Pass --overwrite to start afresh.",
                file=sys.stderr,
            )

    def _prompt_ids(self, row: Row) -> list[int] | None:
        try:
            return row.prompt_ids(self._field, self._vocabulary)
        except RequestError:
            return None

    def _redone(self, row: Row) -> str | None:
        try:
            return json.dumps(lines.result_fields(self._first_result(self._engine, row), row.index))
        except RequestError:
            return None


def _size(line: dict[str, Any]) -> int:
    return len(line.get("logprobs") or ())


_MENDED = "that row was skipped and is good now, but lines are only ever appended, so it has none"
_OTHER_PROMPT = "that prompt now has other ids, as the tokenizer or the chat template has changed"
_OTHER_RESULT = (
    "that row now has another result, as the model's files, the room for tokens, the device or a "
    "library's version has changed"
)
