"""The same rows in every kind of input, and the summary of a run."""

import csv
import gzip
import io
import json
from contextlib import ExitStack
from datetime import date

import pytest

from rollout.cli.main import main
from rollout.cli.sources import Source
from tests.tiny import saying, tiny_tokenizer

datasets = pytest.importorskip("datasets")

TEXTS = [{"id": "007", "question": 'a, "b"\r\nc; \u00e9'}, {"id": "8", "question": "x" * 200_000}]


def read(path, delimiter=None):
    with ExitStack() as stack:
        source = Source(str(path), delimiter, stack)
        count, rows = source.count(), list(source.rows())
    assert [each.index for each in rows] == [*range(count)]
    return rows


def saved(folder, name, rows):
    path, text = folder / name, io.StringIO(newline="")
    if "." not in name:
        datasets.Dataset.from_list(rows).save_to_disk(path)
    elif name.endswith(".parquet"):
        datasets.Dataset.from_list(rows).to_parquet(path)
    else:
        if ".jsonl" in name:
            text.writelines(f"{json.dumps(row)}\n" for row in rows)
        else:
            writer = csv.DictWriter(text, [*rows[0]], delimiter="\t" if ".tsv" in name else ",")
            writer.writeheader(), writer.writerows(rows)
        data = text.getvalue().encode("utf-8-sig")
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return path


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.CSV", "a.csv.gz", "a.tsv", "a.parquet", "a"])
def test_every_kind_reads_the_same(name, tmp_path):
    assert [each.fields for each in read(saved(tmp_path, name, TEXTS))] == TEXTS


@pytest.mark.parametrize("name", ["a.parquet", "a"])
def test_a_table_gives_chats_and_tools_as_they_were_saved(name, tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": "a"}], "tools": [{"properties": {"x": {"n": 1}}}]},
        {"prompt": [{"role": "tool", "content": "b", "name": "f"}], "tools": [{"properties": {}}]},
    ]
    path = saved(tmp_path, name, [row | {"day": date(2024, 2, 1)} for row in rows])
    assert [each.fields for each in read(path)] == [row | {"day": "2024-02-01"} for row in rows]


def test_a_spreadsheets_empty_rows_and_columns_are_passed_over(tmp_path):
    (path := tmp_path / "a.txt").write_text('\nid ;q;;\n1;"a\nb";;\n;;;\n2;c;;\n \n')
    found = [(each.line, each.fields) for each in read(path, ";")]
    assert found == [(3, {"id": "1", "q": "a\nb"}), (6, {"id": "2", "q": "c"})]


@pytest.mark.parametrize(
    ("name", "data", "place", "cause"),
    [
        ("a.csv", b"q\na\nb, c\nd\n", "line 3", "2 cells and the first line 1"),
        ("a.csv", b"q\na\ncaf\xe9\n", "line 3", "0xe9 is not UTF-8"),
        ("a.csv", "q\na\n".encode("utf-16"), "line 1", "save the file as UTF-8"),
        ("a.csv", b"q,q\na,b\n", "line 2", "'q' is there twice"),
        ("a.csv", b'q\na\n"b\nc\n', "line 3", "unexpected end of data"),
        ("a.jsonl.gz", b'{"q": 1}\n', "line 1", "Not a gzipped file"),
        ("a.jsonl.gz", gzip.compress(b'{"q": 1}\n')[:-9], "line ", "ended before"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_has_its_place(name, data, place, cause, tmp_path):
    (path := tmp_path / name).write_bytes(data)
    (bad,) = [each for each in read(path) if each.fault]
    assert bad.place.startswith(place)
    assert cause in bad.fault


def test_what_is_no_table_is_refused_before_the_model_is_looked_for(tmp_path, capsys):
    splits = datasets.DatasetDict({"train": datasets.Dataset.from_list(TEXTS)})
    splits.save_to_disk(tmp_path / "splits")
    (tmp_path / "a.parquet").write_text("{}")
    for name, cause in {"splits": "splits/train", "a.parquet": "as Parquet", "": "folder"}.items():
        assert main(["generate", "no/model", str(tmp_path / name)]) == 2
        assert cause in capsys.readouterr().err


def test_the_summary_covers_a_resumed_run_and_judges_it_again(folder, tmp_path, capsys):
    def run(*flags):
        words = ["generate", folder, source, "-o", output, "--device=cpu", "--kv-tokens=4096"]
        status = main([*map(str, words), "--prompt-field=q", *flags])
        return status, capsys.readouterr().err

    (x, one, two), output = tiny_tokenizer().convert_tokens_to_ids([*"x12"]), tmp_path / "out"
    either = {"choices": ["x1", "x2"], "seed": 0, "temperature": 100.0}
    settings = [saying([x, one]), saying([x, two]), saying([x, one]), either]
    rows = [
        {"q": "a", "key": {"right": right}, "sampling_params": json.dumps(own | {"n": 6})}
        for right, own in zip([["3", "#x1"], ["1"], [], ["2"]], settings, strict=True)
    ]
    source = saved(tmp_path, "a.parquet", rows)
    status, said = run("--answer-field=key.wrong")
    assert (status, "row 1: the row's 'key' has no 'wrong'" in said) == (2, True)

    assert run()[0] == 0
    lines = output.read_text().splitlines(keepends=True)
    right = [json.loads(each)["text"] for each in lines[18:]].count("x2")
    assert 0 < right < 6
    output.write_text("".join(lines[:9]))
    _, said = run("--answer-field=key.right", r"--answer-pattern=x(\d)")
    both_wrong = (6 - right) * (5 - right) / 30
    assert "rows: 4; lines: 24; tokens: 54; " in said
    assert "finish reasons: length 18, stop 6" in said
    assert f"3; pass@1 {(1 + right / 6) / 3:.4f}, pass@2 {(2 - both_wrong) / 3:.4f}, " in said
    assert "pass@6 0.6667" in said
    assert "pass@6 0.0000" in run("--answer-field=key.right")[1]
    assert output.read_text() == "".join(lines)
