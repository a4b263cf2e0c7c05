"""However a file was saved, it reads as the clean one does, or its fault is named by line."""

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout.cli import rows as reader
from tests.malformed import SEEDED

ROWS = [{"prompt": "caf\u00e9\u2028 \U0001f600\r\n]", "id": 10**20}, {"prompt": [1, 2], "x": None}]
LINES = [json.dumps(each, ensure_ascii=False) for each in ROWS]
CLEAN, ARRAY = "\n".join(LINES) + "\n", json.dumps(ROWS, indent=2, ensure_ascii=False)


def read(data):
    data = data.encode() if isinstance(data, str) else data
    return list(reader.read_rows(io.BufferedReader(io.BytesIO(data))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (CLEAN, [1, 2]),
        (CLEAN.rstrip(), [1, 2]),
        (f"\n \n  {LINES[0]}\t\n\n\n{LINES[1]}\n\n\x1a", [3, 6]),
        (f"{LINES[0]}\n\ufeff{LINES[1]}\n", [1, 2]),
        (f"[{LINES[0]},{LINES[1]}]", [1, 1]),
        (f"\n{ARRAY}\n\n", [3, 7]),
    ],
)
def test_every_form_reads_the_same(text, lines, newline, encoding):
    rows = read(text.replace("\n", newline).encode(encoding))
    assert [(each.index, each.line, each.fields) for each in rows] == [
        (index, line, row) for index, (line, row) in enumerate(zip(lines, ROWS, strict=True))
    ]


@pytest.mark.parametrize("text", ["", "\n\n", "\ufeff", "[]", " [\n]\n"])
def test_no_rows(text):
    assert read(text) == []


@pytest.mark.parametrize(
    ("data", "line", "cause", "good"),
    [
        ('{"a": 1}\n\n{"a": \n{"a": 3}\n', 3, "column 6", 2),
        ('{"a": 1} {"a": 2}\n', 1, "Extra data", 0),
        ('{"a": 1, "a": 2}\n', 1, "'a' is there twice", 0),
        (b'{"a": 1}\n{"a": "caf\xe9"}\n{"a": 3}', 2, "0xe9 is not UTF-8", 2),
        (b'[{"a": 1},\n{"a": "caf\xe9"}]', 2, "0xe9 is not UTF-8", 1),
        ('{"a": 1}'.encode("utf-16")[:-1], 1, "not valid utf-16", 0),
        ('{"a":' + "[" * 100_000, 1, "nested too deeply", 0),
        ('[{"a": 1},\n {"a":\n oops}]', 3, "not valid JSON", 1),
        ('[{"a": 1}\n {"a": 2}]', 2, "followed by", 1),
        ('[{"a": 1},\n{"a": "cut', 2, "Unterminated", 1),
        ('[{"a": 1}]\n{"a": 2}', 2, "after the array", 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_has_its_line(data, line, cause, good):
    rows = read(data)
    (bad,) = [each for each in rows if each.fault]
    assert (bad.line, len(rows)) == (line, good + 1)
    assert cause in bad.fault


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
)


@SEEDED
@given(st.lists(VALUES, max_size=6), st.integers(1, 9), st.booleans())
def test_an_array_may_be_cut_anywhere(values, chunk, escapes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "_CHUNK", chunk)
        rows = read(json.dumps(values, indent=1, ensure_ascii=escapes))
    assert [(each.value, each.fault) for each in rows] == [(each, None) for each in values]


@pytest.mark.parametrize("form", ["{}\n", "[{}, 0]"])
def test_a_row_comes_before_the_file_is_read(form):
    source = io.BytesIO((form.format(LINES[0]) + " " * 10**7).encode())
    buffered = io.BufferedReader(source)
    assert next(reader.read_rows(buffered)).fields == ROWS[0]
    assert source.tell() < 10**6
