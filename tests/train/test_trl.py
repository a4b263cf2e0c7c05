"""TRL's trainers on the engine, with no vLLM installed."""

import socket
from itertools import pairwise

import pytest

from rollout import ModelError, RequestError
from tests.api.test_multimodal import multimodal
from tests.processes import Child
from tests.tiny import EOS, VOCAB, scripted_model, slow, tiny_model, tiny_tokenizer
from tests.train.trl_runs import GAP, Runs
from tests.variants import variant_model

pytest.importorskip("trl")


def saved(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("tiny"), tiny_model(), tiny_tokenizer())


@pytest.fixture(scope="module")
def runs():
    with Child(Runs) as child:
        yield child


@pytest.mark.parametrize(
    "settings",
    [
        {"beta": 0.1, "top_k": 30, "use_vllm": True, "vllm_enable_sleep_mode": True},
        {"num_iterations": 2, "max_steps": 4, "gradient_checkpointing": False, "loss_type": "grpo"},
        {"bf16": True, "loss_type": "vespo", "vllm_importance_sampling_mode": "token_mask"},
    ],
)
def test_trl_trains_and_logs_no_gap(runs, folder, settings):
    logs, batches, stats = runs.call("train", folder, settings)
    assert [each[GAP] for each in logs] == [0] * settings.get("max_steps", 3)
    assert all(each["grad_norm"] > 0 for each in logs)
    assert stats["version"] == len(batches) > 1
    assert stats["asleep"] == ("vllm_enable_sleep_mode" in settings)
    if "beta" in settings:
        assert logs[0]["kl"] == 0 < logs[-1]["kl"]
    assert runs.call("evaluate_and_generate") == (0, 3)


@pytest.mark.parametrize(
    ("settings", "with_lora"),
    [({"top_p": 0.8, "vllm_enable_sleep_mode": True}, False), ({"bf16": True}, True)],
)
def test_rloo(runs, folder, settings, with_lora):
    settings = {"num_generations": 4, "beta": 0.1} | settings
    logs, stats = runs.call("train_another", "RLOO", folder, None, settings, with_lora)
    assert [each[GAP] for each in logs] == [0] * 3
    assert logs[0]["kl"] == 0 != logs[-1]["kl"]
    assert (stats["version"], stats["asleep"]) == (3, not with_lora)
    assert runs.call("evaluate_and_generate") == (0, 3)


@pytest.mark.parametrize("with_lora", [False, True])
def test_distillation(runs, folder, tmp_path, with_lora):
    teacher = saved(tmp_path, variant_model("mistral", 1), tiny_tokenizer())
    settings = {"max_steps": 12, "logging_steps": 4, "learning_rate": 1e-2}
    logs, _ = runs.call("train_another", "Distillation", folder, teacher, settings, with_lora)
    assert [each[GAP] for each in logs] == [0] * 3
    assert logs[-1]["loss"] < 0.9 * logs[0]["loss"]
    assert runs.call("evaluate_and_generate") == (0, 3)


@pytest.mark.parametrize("per_generation", [2, 4])
def test_a_step_keeps_its_samples_and_its_micro_batches_keep_groups(runs, folder, per_generation):
    settings = {"gradient_accumulation_steps": 2, "steps_per_generation": per_generation}
    settings |= {"max_steps": 2, "learning_rate": 0, "max_completion_length": 3}
    (ours, norms), (theirs, wanted) = (
        runs.call("micro_batches", folder, settings, regroups) for regroups in (True, False)
    )

    def samples(seen, step):
        return sorted(pair for at, pairs in seen if at == step for pair in pairs)

    def prompts(seen):
        return sum(len({tuple(prompt) for prompt, _ in pairs}) for _, pairs in seen)

    assert [samples(ours, step) for step in (0, 1)] == [samples(theirs, step) for step in (0, 1)]
    assert norms == pytest.approx(wanted, rel=1e-4)
    assert prompts(ours) < prompts(theirs)
    assert per_generation > 2 or prompts(ours) == len(ours)


def test_the_gap_that_rloo_logs_is_measured(runs, folder):
    settings = {"num_generations": 4, "max_steps": 1, "neftune_noise_alpha": 5.0}
    (log,), _ = runs.call("train_another", "RLOO", folder, None, settings)
    assert log[GAP] > 0


def test_with_a_penalty_and_a_regex(runs, folder):
    settings = {"repetition_penalty": 1.3, "vllm_structured_outputs_regex": "[0-9]{4}"}
    logs, batches, _ = runs.call("train", folder, settings)
    assert [each[GAP] for each in logs] == [0] * 3
    texts = [tiny_tokenizer().decode(ids) for batch in batches for ids in batch]
    assert all(text[:4].isdigit() and text[4:] == "<e>" for text in texts)


@pytest.mark.parametrize(
    ("settings", "width"),
    [({"top_k": 2}, 2), ({"top_k": 2, "vllm_importance_sampling_correction": False}, None)],
)
def test_the_loss_has_the_logprobs_and_the_entropy_that_trl_would_take(
    runs, folder, settings, width
):
    ours, theirs, found = runs.call("beside_trl", folder, settings)
    assert found == width
    assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.3},
        {"min_p": 0.3},
        {"vllm_structured_outputs_regex": "[0-9]{3}"},
        {"generation_kwargs": {"top_k": 200}},
    ],
    ids=str,
)
def test_a_mask_of_any_width_takes_one_number_a_token_and_leaves_no_gap(runs, folder, settings):
    # An evaluation comes between the two steps that train on one batch.
    more = {"max_steps": 2, "num_iterations": 2, "eval_strategy": "steps", "eval_steps": 1}
    logs, _, _ = runs.call("train", folder, settings | more | {"beta": 0.1})
    assert [each[GAP] for each in logs] == [0, 0]
    assert logs[0]["kl"] == 0 < logs[0]["grad_norm"]
    assert runs.call("mask_width") == 1


def test_a_setting_that_breaks_the_match_gets_a_warning(runs, folder):
    for name, value in (("neftune_noise_alpha", 5.0), ("repetition_penalty", 1.2)):
        assert name in runs.call("warnings_of", folder, {name: value})
    assert "gap" not in runs.call("warnings_of", folder, {})


def test_with_a_mixture_of_experts(runs, tmp_path):
    folder = saved(tmp_path, variant_model("qwen3-moe"), tiny_tokenizer())
    with pytest.raises(ModelError, match="router_aux_loss_coef=0"):
        runs.call("build", folder, {})
    logs, _, _ = runs.call("train", folder, {"router_aux_loss_coef": 0.0})
    assert [each[GAP] for each in logs] == [0] * 3
    logs, _, _ = runs.call("train_with_lora", folder, {"router_aux_loss_coef": 0.0, "bf16": True})
    assert [each[GAP] for each in logs] == [0] * 3
    assert logs[0]["kl"] == 0 < logs[-1]["kl"]


def check_no_gap_with_and_without_lora(runs, folder, **settings):
    for method in ("train", "train_with_lora"):
        logs, _, _ = runs.call(method, folder, {"beta": 0.1} | settings)
        assert [each[GAP] for each in logs] == [0] * 3
        assert logs[0]["kl"] == 0 < logs[-1]["kl"]


@pytest.mark.parametrize("has_tower", [slow(False), True])
def test_with_qwen3_5(runs, tmp_path, has_tower):
    model = multimodal("qwen3_5") if has_tower else variant_model("qwen3.5")
    check_no_gap_with_and_without_lora(runs, saved(tmp_path, model, tiny_tokenizer()))


@pytest.mark.gpu
def test_with_qwen3_5_on_a_gpu(tmp_path):
    folder = saved(tmp_path, multimodal("qwen3_5"), tiny_tokenizer())
    with Child(Runs) as runs:
        check_no_gap_with_and_without_lora(runs, folder, use_cpu=False, bf16=True)


def test_with_lora(runs, folder):
    logs, _, _ = runs.call("train_with_lora", folder, {})
    assert [each[GAP] for each in logs] == [0] * 3
    assert logs[0]["kl"] == 0 < logs[-1]["kl"]


def test_samples_are_distinct_and_a_resumed_run_repeats_them(runs, folder):
    settings = {"learning_rate": 0.0, "save_strategy": "steps", "save_steps": 2, "max_steps": 4}
    _, batches, _ = runs.call("train", folder, settings, {"prompts": ["same"] * 4})
    assert len({tuple(ids) for batch in batches for ids in batch}) == 16
    assert runs.call("resume", 2) == batches[2:]


@pytest.mark.parametrize(
    ("step", "shuffles"), [(2, True), (4, False)], ids=["first epoch", "later epoch"]
)
def test_a_new_trainer_resumes_to_the_same_weights(runs, tmp_path, step, shuffles):
    folder = saved(tmp_path, variant_model("qwen3.5"), tiny_tokenizer())
    settings = {"save_strategy": "steps", "save_steps": step, "max_steps": step + 2}
    settings |= {"shuffle_dataset": shuffles, "beta": 0.5}
    settings |= {"sync_ref_model": True, "ref_model_sync_steps": step + 1}  # After the checkpoint.
    batches, weights, _ = runs.call("train_anew", folder, settings)
    assert runs.call("train_anew", folder, settings, step) == (batches[step:], weights, [])


@pytest.mark.parametrize(
    ("step", "more", "cause"),
    [
        (3, {}, "shuffle_dataset"),
        (1, {"num_iterations": 2}, "save_steps"),
        (2, {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1}, "sync_ref_model"),
    ],
)
def test_a_resume_that_ends_elsewhere_warns(runs, folder, step, more, cause):
    settings = {"save_strategy": "steps", "save_steps": step, "max_steps": step + 2} | more
    _, weights, warned = runs.call("train_anew", folder, settings)
    assert not warned
    _, resumed, (warning,) = runs.call("train_anew", folder, settings, step)
    assert resumed != weights
    assert cause in warning


@pytest.mark.slow
def test_two_processes_draw_what_one_does(runs, folder):
    _, alone, _ = runs.call("train", folder, {})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Child(Runs, 0, 2, port) as first, Child(Runs, 1, 2, port) as second:
        first.start("train", folder, {}), second.start("train", folder, {})
        (logs, left, _), (_, right, _) = first.finish(), second.finish()
    assert [each[GAP] for each in logs] == [0] * 3
    assert left[0] + right[0] == alone[0]
    assert len({tuple(ids) for ids in alone[0]}) == 4


def test_every_end_id_stops_and_stays(runs, tmp_path):
    model = scripted_model(dict.fromkeys(range(VOCAB), 7))
    model.generation_config.eos_token_id = [EOS, 7]
    logs, batches, _ = runs.call(
        "train", saved(tmp_path, model, tiny_tokenizer()), {"max_steps": 1}
    )
    assert batches == [[[7]] * 4]
    assert logs[0]["completions/clipped_ratio"] == 0


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}], ids=str)
def test_tool_turns_keep_the_bits_and_reuse_their_kv(runs, tmp_path, settings):
    from trl.chat_template_utils import qwen3_chat_template

    tokenizer = tiny_tokenizer()
    call = ["<tool_call>", '\n{"name": "add", "arguments": {"a": 1}}\n', "</tool_call>"]
    tokenizer.add_tokens(call)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.chat_template = qwen3_chat_template
    script = tokenizer.encode("".join(["\n", *call, "<|im_end|>"]), add_special_tokens=False)
    model = scripted_model(dict(pairwise(script)))
    logs, batches, stats = runs.call(
        "train_with_a_tool", saved(tmp_path, model, tokenizer), settings
    )
    assert [(each[GAP], each["tools/call_frequency"]) for each in logs] == [(0, 2)] * 2
    assert logs[0]["tools/failure_frequency"] == 0
    assert tokenizer.decode(batches[0][0]).count("<tool_response>\n2\n") == 2
    assert stats["cached_tokens"] > 0.8 * stats["prompt_tokens"]


@pytest.mark.parametrize(
    ("settings", "error", "named"),
    [
        ({"generation_kwargs": {"num_beams": 2}}, RequestError, "num_beams"),
        ({"generation_kwargs": {"temperature": 2}}, RequestError, "temperature"),
        ({"use_vllm": True, "vllm_mode": "server"}, ModelError, "vllm_mode"),
    ],
)
def test_a_setting_that_cannot_be_kept_is_refused(runs, folder, settings, error, named):
    with pytest.raises(error, match=named):
        runs.call("build", folder, settings)


def test_an_untested_version_is_named(runs, folder):
    assert "untested" not in runs.call("warnings_under", folder, "1.20.3")
    assert "TRL 1.21.0 is untested" in runs.call("warnings_under", folder, "1.21.0")
    with pytest.raises(ImportError, match=r"TRL 2\.0\.0 has no .* pip install"):
        runs.call("warnings_under", folder, "2.0.0", "seams")
