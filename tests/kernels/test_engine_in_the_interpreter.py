"""The whole engine on the Triton back end, as far as that can be had without a GPU."""

import math

import pytest
import torch

from rollout import SamplingParams, train
from rollout.engine.execution import model_runner, worker
from rollout.engine.execution.cuda_graphs import CudaGraphs
from rollout.engine.execution.model_runner import ModelRunner
from rollout.train import arithmetic
from tests.api.test_adapters import adapted
from tests.drafters import fixed_costs, open_speculating
from tests.heads import good_head, guessable_model, widths
from tests.kernels.conftest import INTERPRETED, _target
from tests.tiny import (
    exact_logprobs,
    ids_of,
    open_engine,
    picked,
    random_ids,
    steps_to_a_turn,
    tiny_model,
)
from tests.train.test_gradients import gradients, worst_error
from tests.trees import random_tree
from tests.variants import variant_model

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="test_without_a_gpu.py runs this")
ONE_OF_EACH = {
    "layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2,
    "linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_value_head_dim": 16,
}  # fmt: skip


def add_graphs(core):
    for runner in core.worker._runners:
        runner.capture_graphs()


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    """Like a CUDA graph, a replay repeats the launch that was captured, with its arguments."""

    def capture(graphs, staged):
        graphs._captured.setdefault(staged.variant, staged)

    def run(graphs, staged):
        return graphs._captured.get(staged.variant, staged).launch()

    def choose_backend(model, options):
        return _target("interpreter-float32", model.fp8_weights).ops

    monkeypatch.setattr(worker, "choose_backend", choose_backend)
    monkeypatch.setattr(model_runner, "for_graphs", lambda backend: backend)
    monkeypatch.setattr(ModelRunner, "_compile", lambda *_: None)
    monkeypatch.setattr(CudaGraphs, "capture", capture)
    monkeypatch.setattr(CudaGraphs, "run", run)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    with steps_to_a_turn(2):
        yield


def test_an_adapter_and_the_base_model_share_a_graph():
    base = tiny_model(num_hidden_layers=1)
    models = {None: base, "a": adapted(base, r=4)}
    params = [SamplingParams(max_tokens=n, adapter=name) for n, name in ((4, None), (3, "a"))]
    with open_engine(base, max_running=2, max_model_len=64, max_adapters=1) as engine:
        engine._loop.call(add_graphs)
        engine.load_adapter("a", models["a"])
        rollouts = engine.generate([[5, 6]] * 2, params)
    for each, model in zip(rollouts, models.values(), strict=True):
        exact = picked(exact_logprobs(model, [5, 6], each.token_ids), each.token_ids)
        assert each.logprobs == pytest.approx(exact.tolist(), abs=1e-4)


def test_drafts_are_checked_under_graphs_with_every_report():
    model, prompt = tiny_model(num_hidden_layers=1), random_ids(61)
    model.lm_head.weight.data[265:] *= 5  # So that the draft, which has no bias, is often right.
    params = SamplingParams(
        seed=0, max_tokens=9, top_k=9, logit_bias=dict.fromkeys(range(265), -math.inf),
        frequency_penalty=0.5, logprob_token_ids=[4], return_mask=True,
    )  # fmt: skip
    options = {"max_running": 1, "max_step_tokens": 6, "max_model_len": 128}
    with open_engine(model, max_running=1, max_model_len=128) as engine:
        (plain,) = engine.generate([prompt], params)
    with open_speculating(model, "cpu", model, **options) as engine:
        engine._loop.call(add_graphs)
        (drafted,) = engine.generate([prompt], params)
        assert engine.stats()["accepted_tokens"] > 1
    assert (drafted.token_ids, drafted.mask) == (plain.token_ids, plain.mask)
    assert drafted.mask[8].tolist() == list(range(265, 272))
    assert drafted.chosen_logprobs == pytest.approx(plain.chosen_logprobs, abs=1e-4)


def test_a_head_drafts_under_graphs():
    model = guessable_model("qwen3", num_hidden_layers=1)
    params = SamplingParams(seed=0, max_tokens=7, top_k=9, frequency_penalty=0.5)
    options, prompt = {"max_running": 1, "max_step_tokens": 3, "max_model_len": 128}, [5, 6]
    head = good_head(model)
    with widths(3), fixed_costs(), open_engine(model, speculation=head, **options) as engine:
        engine._loop.call(add_graphs)
        (drafted,) = engine.generate([prompt], params)
        assert engine.stats()["accepted_tokens"] > 1
    with open_engine(model, **options) as engine:
        (plain,) = engine.generate([prompt], params)
    assert drafted.token_ids == plain.token_ids
    assert drafted.logprobs == pytest.approx(plain.logprobs, abs=1e-4)


@pytest.mark.parametrize("variant", ["qwen3", "granitemoe", "qwen3.5"])
def test_generating_and_scoring_match_transformers(variant):
    layers = ONE_OF_EACH if variant == "qwen3.5" else {"num_hidden_layers": 1}
    model = variant_model(variant, attention_bias=True, **layers)
    shared = SamplingParams(n=2, seed=0, max_tokens=3, top_k=20, top_logprobs=2)
    params = [shared, SamplingParams(temperature=0, max_tokens=4, min_tokens=2, stop_token_ids=[0])]
    with open_engine(model, max_running=4, max_step_tokens=50, max_model_len=128) as engine:
        engine._loop.call(add_graphs)
        rollouts = engine.generate([random_ids(63), random_ids(3)], params)
        prompts, completions = [r.prompt_ids for r in rollouts], [r.token_ids for r in rollouts]
        scores = engine.logprob(prompts, completions, entropy=True)

    assert [len(each) for each in completions] == [3, 3, 4]
    assert completions[0] != completions[1]
    for each, score in zip(rollouts, scores, strict=True):
        exact = picked(exact_logprobs(model, each.prompt_ids, each.token_ids), each.token_ids)
        assert each.logprobs == pytest.approx(exact.tolist(), abs=1e-4)
        assert score.logprobs == pytest.approx(exact.tolist(), abs=1e-4)


@pytest.fixture
def trainer_on_triton(monkeypatch, exact_interpreter):
    monkeypatch.setattr(arithmetic, "backend_for", lambda _: _target("interpreter-float32").ops)


def test_fp8_weights_under_graphs_have_the_trainers_bits(trainer_on_triton):
    sizes = {"hidden_size": 144, "head_dim": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = variant_model("qwen3", **sizes)
    with open_engine(model, max_running=1, max_model_len=64, weight_dtype="fp8") as engine:
        engine._loop.call(add_graphs)
        rollouts = engine.generate([[5, 6, 7]], SamplingParams(seed=0, max_tokens=3))
    (ours,) = train.logprob(train.align(model, weight_dtype="fp8"), *ids_of(rollouts))
    assert ours.tolist() == rollouts[0].logprobs


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "variant",
    ["qwen3", "mistral-window", "qwen3.5", "deepseek-v3", "gpt-oss", "nemotron3", "gemma4-moe"],
)
def test_a_trainer_that_shares_prefixes_has_the_samplers_bits(variant, seed, trainer_on_triton):
    model = variant_model(variant, **ONE_OF_EACH if variant == "qwen3.5" else {})
    with open_engine(model, max_running=4, max_model_len=128) as engine:
        params = SamplingParams(n=2, max_tokens=3)
        rollouts = engine.generate(random_tree(seed, count=4, longest=100), params)
    plain = [model(torch.tensor([r.prompt_ids + r.token_ids])).logits[0, -4:-1] for r in rollouts]
    plain = [picked(x.log_softmax(1), r.token_ids) for x, r in zip(plain, rollouts, strict=True)]
    exact = gradients(model, torch.cat(plain).sum())
    shared = train.logprob(train.align(model), *ids_of(rollouts))
    with torch.no_grad():
        alone = [train.logprob(model, *ids_of([each]))[0] for each in rollouts[::2]]
    assert [each.tolist() for each in shared] == [each.logprobs for each in rollouts]
    assert [each.tolist() for each in alone] == [each.logprobs for each in rollouts[::2]]
    error = worst_error(gradients(model, torch.cat(shared).sum()), exact)
    print(f"largest relative error of a parameter's gradient: {error:.1e}")
    assert error < 1e-3
