"""Each recipe and the benchmark, as a user runs them, on a tiny model."""

import json
import os
import random
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from recipes import grpo
from recipes.tool_use import TRAINING
from tests.api.test_multimodal import multimodal
from tests.tiny import (
    VOCAB,
    advance,
    open_engine,
    scripted_model,
    slow,
    tiny_config,
    tiny_model,
    tiny_tokenizer,
)
from tests.variants import variant_model

ROOT = Path(__file__).parent.parent.parent


def run(device, *arguments):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = [sys.executable, "-m", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | hidden, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def guesser(tmp_path_factory):
    """Says a random digit and ends its turn, so some rollouts are rewarded and some are not."""
    folder, tokenizer = tmp_path_factory.mktemp("guesser"), tiny_tokenizer()
    digits = tokenizer.convert_tokens_to_ids(list("0123456789"))
    model = scripted_model(dict.fromkeys(digits, tokenizer.eos_token_id))
    others = [token for token in range(VOCAB) if token not in digits]
    for digit in digits:
        model.lm_head.weight.data[digit, others] = 1
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "recipe",
    [
        "grpo",
        pytest.param("colocated", marks=pytest.mark.whole_gpu),
        slow("asynchronous"),
        slow("partial"),
    ],
)
def test_a_recipe_trains(recipe, guesser, device):
    output = run(device, f"recipes.{recipe}", "--model", guesser, "--steps", 3)
    steps = re.findall(r"step +\d+  reward (\S+) +\d+ tokens/s  logprob gap ([^\s,]+)", output)
    assert len(steps) == 3
    assert 0 < max(float(reward) for reward, _ in steps) < 1
    # The engine has the trainer's weights, unless the recipe lets them lag.
    fresh = steps[:1] if recipe == "asynchronous" else steps
    assert {gap for _, gap in fresh} == {"0"}
    assert re.search(r"held-out reward \S+ -> \S+", output)
    if (recipe, device) == ("grpo", "cpu"):
        drafted = run(device, "recipes.draft_head", "--model", guesser, "--steps", 3)
        assert drafted.count("tokens a step") == 3
        assert output.split("weights")[1] == drafted.split("weights")[1]
        with open_engine(guesser) as untrained:
            assert grpo.digest(untrained) not in output


@pytest.mark.slow
def test_grpo_has_no_gap_with_fp8_weights(tmp_path, device):
    tiny_model().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    output = run(device, "recipes.grpo", "--model", tmp_path, "--steps", 2, "--weight-dtype", "fp8")
    assert re.findall(r"logprob gap (\S+)", output) == ["0"] * 2


@pytest.mark.slow
def test_ppo_updates_the_engine_from_a_policy_with_a_value_head(guesser, device):
    output = run(device, "recipes.ppo", "--model", guesser, "--steps", 3)
    steps = re.findall(r"logprob gap (\S+), value loss (\S+)", output)
    assert [gap for gap, _ in steps] == ["0"] * 3
    assert max(float(loss) for _, loss in steps) > 0


@pytest.mark.slow
def test_distillation_brings_the_student_closer(tmp_path, device):
    for seed, name in enumerate(("student", "teacher")):
        tiny_model(seed).save_pretrained(tmp_path / name)
        tiny_tokenizer().save_pretrained(tmp_path / name)
    models = "--model", tmp_path / "student", "--teacher", tmp_path / "teacher"
    output = run(device, "recipes.distill", *models, "--steps", 4)
    assert re.findall(r"logprob gap (\S+)", output) == ["0"] * 4
    ((before, after),) = re.findall(r"held-out KL (\S+) -> (\S+)", output)
    assert float(after) < float(before)


@pytest.mark.slow
@pytest.mark.whole_gpu
def test_the_training_benchmark(device):
    command = "rollout.benchmarks.training", "tiny", "--shrink", 64
    results = dict(line.split(": ", 1) for line in run(device, *command).splitlines())
    assert json.loads(results.pop("against the sampler"))["changed"] == 0
    assert list(results) == ["32 x 8", "8 x 32", "1 x 256", "long_prompt", "grpo"]
    *parts, last = run(device, *command, "--step").splitlines()
    names = ["generate", "sleep", "forward", "backward", "optimiser", "wake", "update", "the"]
    assert [line.split()[0] for line in parts] == names
    assert last.endswith(": 0")


@pytest.mark.slow
def test_grpo_trains_a_qwen3_5(tmp_path, device):
    """Two large features make it say a digit and end its turn. Its layers choose the digit."""
    model, tokenizer = multimodal("qwen3_5_moe"), tiny_tokenizer()
    digits = tokenizer.convert_tokens_to_ids(list("0123456789"))
    embedding, head = model.get_input_embeddings().weight.data, model.lm_head.weight.data
    embedding[:, 0], head[:, :2] = 300, 0
    embedding[digits, :2] = embedding.new_tensor([0, 300])
    head[digits, 0] = head[tokenizer.eos_token_id, 1] = 2
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    output = run(device, "recipes.grpo", "--model", tmp_path, "--steps", 6)
    rewards, gaps = zip(*re.findall(r"reward (\S+) .* logprob gap (\S+)", output), strict=True)
    assert gaps == ("0",) * 6
    assert max(map(float, rewards[:-1])) > 0  # So the weights moved.


@pytest.mark.slow
def test_the_tool_recipe_is_killed_and_resumed_to_the_same_weights(tmp_path):
    """The model asks for one sum, and takes a guess at any other."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}<e>{% endfor %}"
        "{{ '!' if messages[-1].role == 'tool' else '?' }}"
    )
    right = [f" {a + b}" for a, b in random.Random(1).sample(TRAINING, 4)]
    tokenizer.add_tokens(right)
    *script, reply = tokenizer.encode("?1+2=!", add_special_tokens=False)
    guesses = tokenizer.convert_tokens_to_ids(right)
    model = scripted_model(dict(pairwise(script)) | dict.fromkeys(guesses, tokenizer.eos_token_id))
    model.lm_head.weight.data[guesses, reply] = 2
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    command = ["recipes.tool_use", "--model", tmp_path, "--steps", 4]
    whole = run("cpu", *command)
    assert re.match(
        r"step  1  reward 0\.[1-9]\d  logprob gap 0  \['1\+2=', 'The answer is 3", whole
    )
    command += ["--checkpoint", tmp_path / "checkpoint"]
    with subprocess.Popen(
        [sys.executable, "-m", *map(str, command)], cwd=ROOT, stdout=subprocess.PIPE,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    ) as killed:  # fmt: skip
        killed.stdout.readline()
        killed.kill()
    resumed = run("cpu", *command)
    assert "step  1" not in resumed
    assert whole.endswith(resumed)


def test_a_straggler_goes_on_as_if_it_had_not_been_cut(w0):
    from recipes.partial import Group

    with open_engine(w0, tokenizer=tiny_tokenizer()) as engine:
        whole, cut = Group((1, 2), seed=5), Group((1, 2), seed=5)
        whole.add(engine, whole.submit(engine, 3).result()[0])
        for steps in (0, 4, 5):
            engine.pause()
            request = cut.submit(engine, 3)
            advance(engine, steps)
            engine.abort()
            cut.add(engine, request.result()[0])
        assert len(cut.rollouts[3].token_ids) == 9
        assert 3 in cut.unfinished
        engine.resume()
        cut.add(engine, cut.submit(engine, 3).result()[0])
    assert cut.rollouts == whole.rollouts


@pytest.mark.slow
def test_the_trl_recipe(guesser):
    pytest.importorskip("trl")
    output = run("cpu", "recipes.trl_grpo", "--model", guesser, "--steps", 2)
    assert re.findall(r"step +\d+  reward \S+  logprob gap (\S+)", output) == ["0", "0"]


def test_the_benchmark_writes_its_report(tmp_path):
    tiny_config().save_pretrained(tmp_path)
    output = tmp_path / "report.json"
    systems = "--systems", "rollout", "transformers"
    run("cpu", "rollout", "bench", tmp_path, *systems, "--output", output)
    report = json.loads(output.read_text())
    assert report["rollout"]["group"]["tokens"] == report["transformers"]["group"]["tokens"] == 2048
    assert report["versions"]["torch"]
    assert report["hardware"]["cpu_cores"]


@pytest.mark.slow
def test_the_draft_head_benchmark_times_a_step(tmp_path, device):
    variant_model("qwen3.5").save_pretrained(tmp_path)
    command = "rollout.benchmarks.draft_head", tmp_path, "--step-costs", "--max-tokens", 24
    table = re.findall(r"\| (\d+) \| (\S+) \| (\S+) \|", run(device, *command))
    assert [rows for rows, *_ in table] == ["1", "32"]
    assert all(float(plain) > 0 and float(drafting) > 0 for _, plain, drafting in table)


@pytest.mark.slow
def test_a_short_soak():
    sizes = "--cycles", 10, "--requests", 2000, "--episodes", 20
    output = run("cpu", "rollout.benchmarks.soak", "tiny", *sizes)
    assert "Nothing grew" in output
    assert all(each in output for each in ("refused", "cancelled", "abort", "error", "length"))
