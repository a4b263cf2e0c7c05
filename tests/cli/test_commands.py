"""The commands give what the API gives, keep what they were given, and lose nothing."""

import fcntl
import json
import shutil
import subprocess
import sys
import time
from dataclasses import fields

import pytest
import torch

from rollout import SamplingParams
from rollout.cli import generate
from rollout.cli.main import main
from rollout.kernels.cpu import matmul
from tests.api.test_chat import TOOL, WITH_TOOLS
from tests.tiny import classifier, open_engine, tiny_tokenizer

PROMPTS = ["hello", [{"role": "user", "content": "hi"}], [5, 6, 7], "hello"]
ROWS = [
    {"id": index, "prompt": prompt, "meta": {"é": [None]}} for index, prompt in enumerate(PROMPTS)
]
PAIRS = [
    row | {"completion": each} for row, each in zip(ROWS, ["a b", [3], "", [4, 5]], strict=True)
]
FLAGS = {"generate": ("-n", 3, "--max-tokens", 4), "score": ()}


def test_generate_gives_what_the_api_gives_in_the_inputs_order(command, folder):
    rows = [ROWS[0] | {"sampling_params": {"max_tokens": 60, "n": 1, "top_k": None}}, *ROWS[1:]]
    status, found, _ = command("generate", rows, "-n", 2, "--max-tokens", 5, "--top-k", 9)
    params = [
        SamplingParams(n=1, max_tokens=60, top_k=9),
        *[SamplingParams(n=2, max_tokens=5, top_k=9)] * 3,
    ]
    with open_engine(folder) as engine:
        rollouts = engine.generate(PROMPTS, params)
    assert status == 0
    for line, rollout in zip(found, rollouts, strict=True):
        assert line.items() >= rows[rollout.prompt_index].items()
        for name in ("prompt_ids", "token_ids", "logprobs", "text", "seed", "sample_index"):
            assert line[name] == getattr(rollout, name)


def test_score_takes_ids_by_position_and_a_reward_model(command, tmp_path):
    _, made, _ = command("generate", ROWS, "--max-tokens", 3, "--top-logprobs", 2)
    flags = "--completion-field", "token_ids", "--overwrite"
    _, scored, _ = command("score", made, *flags, "--token-ids-field", "top_ids")
    assert [line["chosen_logprobs"] for line in scored] == [line["top_logprobs"] for line in made]

    classifier("Sequence").save_pretrained(reward_model := tmp_path / "reward")
    flags += "--prompt-field", "prompt_ids"
    _, scored, _ = command("score", made, *flags, model=reward_model)
    with open_engine(reward_model) as engine:
        values = engine.value(
            *([line[name] for line in made] for name in ("prompt_ids", "token_ids"))
        )
    assert [(x["values"], x["reward"]) for x in scored] == [(x.values, x.reward) for x in values]
    status, _, errors = command("score", made, *flags, "--entropy", model=reward_model)
    assert (status, "has no logprobs" in errors) == (2, True)


def test_there_is_a_flag_for_every_setting():
    assert set(generate._SAMPLING) == {each.name for each in fields(SamplingParams)} - {"adapter"}


def test_generated_lines_can_be_scored_and_no_field_is_lost(command):
    rows = [row | {"text": "mine", "input_text": "mine too"} for row in ROWS]
    _, made, _ = command("generate", rows, "--max-tokens", 6, "--seed", 1, "--temperature", 0.5)
    assert (made[0]["input_input_text"], made[0]["input_text"]) == ("mine", "mine too")
    flags = "--completion-field", "token_ids", "--temperature", 0.5, "--top-logprobs", 2
    status, scored, _ = command("score", made, *flags, "--entropy", "--overwrite")
    assert status == 0
    for line, before in zip(scored, made, strict=True):
        assert line["logprobs"] == line["input_logprobs"] == before["logprobs"]
        assert len(line["entropy"]) == len(line["top_ids"]) == len(before["token_ids"])
    assert command("score", made, *flags, "--entropy")[:2] == (0, scored)


def test_the_output_is_strict_json(command, tmp_path):
    flags = "--top-k", 2, "--top-logprobs", 3, "--logprob-mode", "filtered", "--return-mask"
    row = {"prompt": "a\u2028b", "half": "\ud83d"}
    _, (line,), _ = command("generate", [row], "--max-tokens", 1, *flags)
    json.loads((tmp_path / "out.jsonl").read_bytes(), parse_constant=pytest.fail)
    assert line.items() >= row.items()
    assert line["top_logprobs"][0][2] is None
    assert line["mask"] == [sorted(line["top_ids"][0][:2])]


@pytest.mark.parametrize("name", FLAGS)
def test_a_run_goes_on_from_wherever_it_was_cut(command, tmp_path, name):
    command(name, PAIRS, *FLAGS[name])
    path = tmp_path / "out.jsonl"
    whole = path.read_bytes()
    ends = [at + 1 for at, byte in enumerate(whole) if byte == 10]
    for cut in (0, 5, ends[0] - 1, *ends[:4], ends[1] + 90, len(whole)):
        path.write_bytes(whole[:cut] + bytes(7 * (cut % 2)))  # A power cut can leave zeros.
        assert command(name, PAIRS, *FLAGS[name], "--max-running", 2)[0] == 0
        assert path.read_bytes() == whole


def test_a_killed_run_loses_and_repeats_nothing(command, folder, tmp_path):
    rows = [{"prompt": [1 + index % 200], "id": index} for index in range(400)]
    flags = "-n", 2, "--max-tokens", 8
    _, whole, _ = command("generate", rows, *flags)
    (path := tmp_path / "out.jsonl").write_text("")
    words = ["generate", folder, tmp_path / "in.jsonl", "-o", path, "--max-running", 1, *flags]
    with subprocess.Popen(
        [sys.executable, "-m", "rollout", *map(str, words), "--device=cpu"]
    ) as run:
        while path.stat().st_size < 3000 and run.poll() is None:
            time.sleep(0.01)
        run.kill()
    assert 0 < path.read_text().count("\n") < len(whole)
    status, found, errors = command("generate", rows, *flags, "--progress")
    assert (status, found) == (0, whole)
    assert "400/400" in errors


def test_pipes(folder):
    words = [sys.executable, "-m", "rollout", "score", folder, "-", "--device", "cpu"]
    run = subprocess.run(words, input=json.dumps(PAIRS), capture_output=True, text=True, check=True)
    assert [json.loads(line)["id"] for line in run.stdout.splitlines()] == [0, 1, 2, 3]


def test_an_output_of_another_run_is_left_as_it_is(command, w1, tmp_path):
    w1.save_pretrained(other := tmp_path / "other")
    _, before, _ = command("score", PAIRS)
    for cause, (status, after, errors) in {
        "other weights or settings": command("score", PAIRS, "--temperature", 2),
        "other weights": command("score", PAIRS, model=other),
        "not for the input's line 2": command("score", [PAIRS[0], PAIRS[1] | {"id": 9}]),
        "past the input's end": command("score", PAIRS[:3]),
        "input too": command("score", PAIRS, "-o", tmp_path / "in.jsonl", "--overwrite"),
        "not a folder": command("score", PAIRS, "--tokenizer", "./nowhere", "--overwrite"),
    }.items():
        assert (status, after) == (2, before)
        assert cause in errors
    path = tmp_path / "out.jsonl"
    with path.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in command("score", PAIRS)[2]
    path.write_text("".join(path.read_text().splitlines(keepends=True)[::2]))
    assert "nothing for the input's line 2" in command("score", PAIRS)[2]
    path.write_text('{"mine": 1}')
    assert command("score", PAIRS)[:2] == (2, [{"mine": 1}])


@pytest.mark.parametrize("name", FLAGS)
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("{oops", "not valid JSON"),
        ('"text"', "must be an object"),
        ({"Prompt": "a"}, "'Prompt' but not 'prompt'"),
        ({"prompt": 5, "completion": "a"}, "the prompt must be"),
        ({"prompt": None, "completion": "a"}, "the prompt must be"),
        ({"prompt": [{"role": "user", "text": "a"}], "completion": "a"}, '"content"'),
        ({"prompt": [999], "completion": "a"}, "the prompt has id 999"),
        ({"prompt": "a" * 3000, "completion": "a"}, "max_model_len"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_row_is_named_by_its_line(command, name, bad, cause):
    def ids(lines):
        return sorted({line["id"] for line in lines})

    rows = [*PAIRS[:2], "", bad, PAIRS[3]]
    status, found, errors = command(name, rows, *FLAGS[name])
    assert (status, ids(found)) == (2, [0, 1])
    assert "in.jsonl, line 4: " in errors
    assert cause in errors
    status, found, errors = command(name, rows, *FLAGS[name], "--skip-bad-rows")
    assert (status, ids(found)) == (0, [0, 1, 3])
    assert "line 4" in errors


def test_bad_settings_are_named(command):
    assert "temperature" in command("generate", ROWS, "--temperature", -1)[2]
    assert (
        "no setting 'beams'"
        in command("generate", [ROWS[0] | {"sampling_params": {"beams": 2}}])[2]
    )
    assert "not a folder" in command("score", PAIRS, model="./nowhere")[2]


def test_check_passes_and_can_fail(folder, device, capsys, monkeypatch):
    assert main(["check", str(folder), "--device", device, "--kv-tokens", "8192", "--trainer"]) == 0
    report = capsys.readouterr().out.splitlines()[1:]
    assert [line.split()[0] for line in report] == ["ok"] * 8
    assert device == "cuda" or "with 0 tokens drafted" not in report[-2]

    def by_height(self, x, weight, out=None, bias=None):
        return torch.mul(x @ weight.T, 1 + 1e-6 * len(x), out=out)

    monkeypatch.setattr(matmul.Matmul, "logits", by_height)
    assert main(["check", str(folder), "--device", "cpu"]) == 1
    assert "FAILED in one batch" in capsys.readouterr().out


def test_text_needs_a_tokenizer_and_can_be_given_one(command, w0, tmp_path):
    w0.save_pretrained(bare := tmp_path / "bare")
    tiny_tokenizer().save_pretrained(words := tmp_path / "words")
    assert "needs a tokenizer" in command("score", PAIRS, model=bare)[2]
    assert len(command("score", PAIRS, "--tokenizer", words, model=bare)[1]) == 4


@pytest.fixture
def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


@pytest.mark.parametrize("as_text", [False, True])
def test_a_rows_tools_and_variables_reach_the_template(command, copied, as_text):
    (copied / "chat_template.jinja").write_text(WITH_TOOLS)
    options = {"tools": [TOOL], "chat_template_kwargs": {"mood": "!"}}
    options = {name: json.dumps(each) if as_text else each for name, each in options.items()}
    rows = [PAIRS[1] | options, PAIRS[1] | dict.fromkeys(options)]
    _, made, _ = command("generate", rows, "--max-tokens", 3, model=copied)
    assert [tiny_tokenizer().decode(line["prompt_ids"]) for line in made] == [
        "[f]!hi;bot:",
        "hi;bot:",
    ]
    flags = "--completion-field", "token_ids", "--overwrite"
    _, scored, _ = command("score", made, *flags, model=copied)
    assert [line["logprobs"] for line in scored] == [line["logprobs"] for line in made]


@pytest.mark.parametrize("name", FLAGS)
def test_a_resumed_run_says_where_it_will_differ_from_a_fresh_one(command, copied, name):
    def resumed(rows):
        status, found, errors = command(name, rows, *FLAGS[name], "--skip-bad-rows", model=copied)
        assert (status, {line["id"] for line in found}) == (0, {1, 2, 3})
        return errors

    rows = [{"id": 0}, *PAIRS[1:]]
    resumed(rows)
    assert "warning" not in resumed(rows)
    assert "line 1: that row was skipped and is good now" in resumed(PAIRS)

    config = json.loads((path := copied / "config.json").read_text())
    path.write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert "that row now has another result" in resumed(rows)
    path.write_text(json.dumps(config))

    (copied / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert "will differ from a fresh run's, first at the input's line 2" in resumed(rows)
