"""What a run says at its end: its size, its speed, its finish reasons and its pass@k."""

import math
import re
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from rollout.cli.rows import Row
from rollout.errors import RequestError


class Answers:
    """Says whether a text gives a row's answer."""

    def __init__(self, field: str, pattern: str | None) -> None:
        self._field = field
        try:
            self._pattern = None if pattern is None else re.compile(pattern)
        except re.error as error:
            raise RequestError(f"--answer-pattern is no regular expression: {error}") from error

    def of(self, row: Row) -> set[str]:
        """Those that count as right. The pattern applies to them too, where it matches."""
        first, *inner = [self._field] if self._field in row.fields else self._field.split(".")
        value = row.field(first, "--answer-field")
        for name in inner:
            if not isinstance(value, dict) or name not in value:
                raise RequestError(
                    f"the row's {first!r} has no {name!r}, which --answer-field names"
                )
            value = value[name]
        texts = [
            str(each)
            for each in (value if isinstance(value, list) else [value])
            if each is not None
        ]
        return {answer for text in texts if (answer := self.given(text) or text.strip())}

    def given(self, text: str) -> str | None:
        """The last match: its first group that took part, or else all of it."""
        if self._pattern is None:
            return text.strip()
        if not (matches := list(self._pattern.finditer(text))):
            return None
        groups = (each for each in matches[-1].groups() if each is not None)
        return next(groups, matches[-1][0]).strip()


class Summary:
    """Of the whole output, with the lines that an earlier run wrote. The speed is this run's."""

    def __init__(self, answers: Answers | None) -> None:
        self._answers, self._began = answers, time.monotonic()
        self._lines = self._tokens = self._earlier_tokens = 0
        self._reasons: Counter[str] = Counter()
        self._rows: Counter[tuple[int, int]] = Counter()  # By (judged samples, right ones).
        self._index, self._tally = -1, (0, 0)  # Of the last row.

    def start_clock(self) -> None:
        self._began, self._earlier_tokens = time.monotonic(), self._tokens

    def add(self, row: Row, result: Mapping[str, Any]) -> None:
        self._lines += 1
        self._tokens += len(result.get("logprobs") or ())
        if "finish_reason" in result:
            self._reasons[result["finish_reason"]] += 1
        if row.index == self._index:
            self._rows[self._tally] -= 1
        else:
            self._index, self._tally = row.index, (0, 0)
        if self._answers and (expected := self._answers.of(row)):
            is_right = self._answers.given(result.get("text") or "") in expected
            self._tally = self._tally[0] + 1, self._tally[1] + is_right
        self._rows[self._tally] += 1

    def __str__(self) -> str:
        speed = (self._tokens - self._earlier_tokens) / (time.monotonic() - self._began)
        lines = [
            f"rows: {self._rows.total():,}; lines: {self._lines:,}; tokens: {self._tokens:,}; "
            f"tokens a second: {speed:,.0f}"
        ]
        if self._reasons:
            counts = (f"{reason} {count:,}" for reason, count in self._reasons.most_common())
            lines.append(f"finish reasons: {', '.join(counts)}")
        if judged := +Counter({tally: rows for tally, rows in self._rows.items() if tally[0]}):
            most = min(samples for samples, _ in judged)
            ks = sorted({most, *(2**power for power in range(most.bit_length()))})
            rates = (f"pass@{k} {_pass_at(k, judged):.4f}" for k in ks)
            lines.append(f"rows with an answer: {judged.total():,}; {', '.join(rates)}")
        return "\n".join(lines)


def _pass_at(k: int, rows: Counter[tuple[int, int]]) -> float:
    """The chance that k of a row's samples, taken at random, include a right one."""
    missed = sum(
        count * (math.comb(samples - right, k) / math.comb(samples, k))
        for (samples, right), count in rows.items()
    )
    return 1 - missed / rows.total()
