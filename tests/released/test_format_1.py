"""A run that the first release began can be finished today. Never edit the files that it wrote."""

import hashlib
import json

import pytest

from tests.released.runs import FOLDER, RUNS, words, write_model
from tests.released.surface import entry_point
from tests.released.tree import ROOT

WEIGHTS_SHA256 = "c287a166ef3d2cd601cd5a7e4f6d24fbbfd1ee14af057a7292b81384d8e8221b"
# Their last bits differ between CPUs, so today's run on this one stands in for the release's.
FLOATS = ("logprobs", "top_logprobs", "entropy")

main = entry_point(ROOT)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("model"))
    found = hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
    assert found == WEIGHTS_SHA256, "the test's model is not the one that the release ran on"
    return folder


def stored_lines(run):
    return (FOLDER / f"{run}.jsonl").read_bytes().splitlines(keepends=True)


@pytest.mark.parametrize("run", RUNS)
def test_a_file_that_was_cut_anywhere_is_finished(model, tmp_path, run):
    stored, output = stored_lines(run), tmp_path / "out.jsonl"
    assert main(words(run, model, output)) == 0
    fresh = map(json.loads, output.read_bytes().splitlines())
    expected = [
        [(name, new[name] if name in FLOATS else value) for name, value in old.items()]
        for old, new in zip(map(json.loads, stored), fresh, strict=True)
    ]
    for whole in range(1, len(stored)):
        kept = b"".join(stored[:whole])
        # In turn: just before a line's end, between two lines, and in a line's marker.
        output.write_bytes(kept + stored[whole][: (-1, 0, 30)[whole % 3]])
        assert main(words(run, model, output)) == 0, whole
        assert output.read_bytes().startswith(kept)
        added = map(json.loads, output.read_bytes().removeprefix(kept).splitlines())
        for line, fields in zip(added, expected[whole:], strict=True):
            assert [item for item in line.items() if item[0] in dict(fields)] == fields


@pytest.mark.parametrize("run", RUNS)
def test_a_finished_file_is_left_as_it_is(model, tmp_path, run):
    (output := tmp_path / "out.jsonl").write_bytes(whole := b"".join(stored_lines(run)))
    assert main(words(run, model, output)) == 0
    assert output.read_bytes() == whole


def test_a_file_of_other_settings_is_still_refused(model, tmp_path):
    (output := tmp_path / "out.jsonl").write_bytes(begun := stored_lines("generate")[0])
    assert main([*words("generate", model, output), "--temperature", "2"]) == 2
    assert output.read_bytes() == begun
