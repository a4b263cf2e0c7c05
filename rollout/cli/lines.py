"""The output format: each line is a marker, an input row's fields, and then one result's."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from rollout.results import Rollout, Score, Value
from rollout.sampling.mask import Mask

FORMAT = 1
_ALWAYS_WRITTEN = ("text", "stop_reason", "error")  # Others are None only if not asked for.
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")  # To some readers.


def marker(run: str) -> dict[str, Any]:
    return {"rollout_format": FORMAT, "rollout_run": run}


def result_fields(result: Rollout | Score | Value, index: int) -> dict[str, Any]:
    """Leaves out `cached_tokens`, which depends on timing."""
    values = {each.name: getattr(result, each.name) for each in fields(result) if each.compare}
    kept = {n: v for n, v in values.items() if v is not None or n in _ALWAYS_WRITTEN}
    return {name: _plain(value) for name, value in kept.items()} | {"prompt_index": index}


def merged(run: str, row: Mapping[str, Any], result: Mapping[str, Any]) -> dict[str, Any]:
    """An input field whose name is taken is kept under that name with "input_" before it."""
    line = marker(run)
    taken = {*line, *result}
    for name, value in row.items():
        if name in taken:
            while name in taken or name in row:
                name = f"input_{name}"
            taken.add(name)
        line[name] = value
    return line | dict(result)


def is_written_for(line: Mapping[str, Any], row: Mapping[str, Any]) -> bool:
    """Whether an output line holds these input fields, and in this order."""
    own: Iterable[tuple[str, Any]] = list(line.items())[len(marker("")) :][: len(row)]
    theirs = [(re.sub("^(input_)+", "", name), value) for name, value in own]
    ours = [(re.sub("^(input_)+", "", name), value) for name, value in row.items()]
    return json.dumps(theirs) == json.dumps(ours)  # Unlike `==`, this takes NaN for itself.


def own_result(line: Mapping[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of an output line that come after the input row's."""
    return dict(list(line.items())[len(marker("")) + len(row) :])


def encoded(line: Mapping[str, Any]) -> bytes:
    text = json.dumps(line, ensure_ascii=False, separators=(",", ":"))
    text = _LINE_BREAKS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    return f"{text}\n".encode(errors="backslashreplace")  # Half a surrogate pair stays escaped.


def _plain(value: Any) -> Any:
    """JSON has no -inf or NaN, so they become null."""
    if isinstance(value, Mask):
        return [ids.tolist() for ids in value]
    if isinstance(value, np.ndarray | list) and not np.isfinite(value).all():
        return [_plain(each) for each in value]
    if isinstance(value, np.ndarray | np.floating):
        value = value.tolist()
    return None if isinstance(value, float) and not math.isfinite(value) else value
