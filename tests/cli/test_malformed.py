"""A damaged file gives rows and named faults, and never another exception."""

import json
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cli.test_rows import ARRAY, CLEAN, ROWS, read
from tests.malformed import SEEDED, spliced, with_one_change

FILES = [text.encode(codec) for text in (CLEAN, ARRAY) for codec in ("utf-8", "utf-16")]
ROW = {
    "prompt": [{"role": "user", "content": "a"}],
    "completion": [1, 2],
    "sampling_params": {"n": 1, "seed": 0, "top_k": 3, "stop": ["a"], "logit_bias": {"1": 1}},
}
BLANK = " \t\n\ufeff\x1a"


def values_in(data):
    """As the standard library reads the whole file, or None if it cannot."""
    try:
        text = re.sub("\r\n?", "\n", data.decode(json.detect_encoding(data))).strip(BLANK)
        if text.startswith("["):
            return json.loads(re.sub(r",\s*]$", "]", text))  # The reader allows a last comma.
        return [json.loads(each) for line in text.split("\n") if (each := line.strip(BLANK))]
    except ValueError:
        return None


@settings(SEEDED, max_examples=500)
@given(st.sampled_from(FILES).flatmap(spliced) | st.binary())
def test_any_bytes_give_their_rows_in_order_or_a_fault(data):
    rows, values = read(data), values_in(data)
    if values is None:
        assert any(each.fault for each in rows)
    else:
        assert [(each.value, each.fault) for each in rows] == [(each, None) for each in values]
    lines = [each.line for each in rows]
    assert lines == sorted(lines)
    assert all(1 <= line <= len(data) + 1 for line in lines)


@settings(SEEDED, max_examples=200)
@given(spliced(json.dumps(ROWS[1]).encode()))
def test_a_damaged_line_harms_no_other(line):
    rows = read(CLEAN.encode() + line + b"\n" + CLEAN.encode())
    assert [each.fields for each in rows[:2] + rows[-2:]] == ROWS * 2


@settings(SEEDED, max_examples=8)
@given(st.sampled_from(["generate", "score"]), st.lists(with_one_change(ROW), min_size=25))
def test_each_row_is_answered_or_named(command, name, rows):
    flags = ["--max-tokens", 1] * (name == "generate")
    rows = [ROW, *rows]  # A file that began with a list would be read as one JSON array.
    rows = [row | {"id": at} if isinstance(row, dict) else [row] for at, row in enumerate(rows)]
    status, found, errors = command(name, rows, *flags, "--skip-bad-rows", "--overwrite")
    answered = {line["id"] for line in found}
    assert status == 0
    assert [at in answered for at in range(len(rows))] == [
        f"line {at + 1}: " not in errors for at in range(len(rows))
    ]
