"""The promise: nothing but weights, prompt, settings, seed and index changes a bit."""

import random
from dataclasses import replace

import pytest
import torch

from rollout import SamplingParams
from rollout.engine.execution.step_output import StepOutput
from tests.tiny import advance, open_engine, random_ids, slow, tiny_config, tiny_model, trace
from tests.variants import variant_model

SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.6, "top_p": 0.9, "top_logprobs": 3},
    {"temperature": 1.5, "top_k": 20},
    {"min_p": 0.05, "logprob_mode": "filtered"},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.95, "logprob_mode": "raw"},
    {"stop_token_ids": range(0, 272, 9), "top_logprobs": 1},
]
LENGTHS = [1, 2, 15, 16, 17, 55, 63, 64, 65, 128, 500, 511, 512, 513, 1020]
PROMPTS = [random_ids(length) for length in LENGTHS]
PROMPTS += [random_ids(1020)[:length] for length in (64, 512, 600, 1019)]  # Shared prefixes.
PARAMS = [
    SamplingParams(n=2, seed=index, max_tokens=20, **SETTINGS[index % len(SETTINGS)])
    for index in range(len(PROMPTS))
]


@pytest.fixture(
    scope="module", params=["qwen3", slow("mistral"), slow("granitemoe"), slow("gemma3")]
)
def model(request):
    if request.param in ("granitemoe", "gemma3"):
        return variant_model(request.param)
    if request.param == "mistral":
        return tiny_model(0, "mistral", sliding_window=100, num_attention_heads=6, head_dim=64)
    return tiny_model(0, hidden_size=128, head_dim=128)


@pytest.fixture(scope="module")
def alone(model, device):
    """Each sample by itself, in one prefill, with no cache and no graphs."""
    with open_engine(model, device, max_running=1, prefix_cache=False, cuda_graphs=False) as engine:
        return engine.generate(PROMPTS, PARAMS)


@pytest.mark.gate
@pytest.mark.parametrize(
    "options",
    [
        {"max_running": 64},
        slow({"max_running": 64, "cuda_graphs": False}),
        {"max_running": 5, "max_step_tokens": 17},
        {"max_step_tokens": 63, "prefix_cache": False},
        {"max_step_tokens": 513},
    ],
    ids=str,
)
def test_batching_chunking_graphs_and_the_cache(model, device, alone, options):
    with open_engine(model, device, kv_tokens=16384, **options) as engine:
        assert engine.generate(PROMPTS, PARAMS) == alone
        again = engine.generate(PROMPTS, PARAMS)
        assert again == alone
        hits = [
            len(each.prompt_ids) - 1 if options.get("prefix_cache", True) else 0 for each in again
        ]
        assert [each.cached_tokens for each in again] == hits


@pytest.mark.gate
def test_shuffled_and_arriving_at_any_time(model, device, alone):
    order = random.Random(0).sample(range(len(PROMPTS)), len(PROMPTS))
    with open_engine(model, device, max_step_tokens=300) as engine:
        engine.pause()
        requests = {}
        for index in order:
            requests[index] = engine.submit(PROMPTS[index], PARAMS[index])
            advance(engine, index % 4)
        engine.resume()
        rollouts = [each for index in sorted(order) for each in requests[index].result()]
    assert trace(rollouts) == trace(alone)


@pytest.mark.gate
def test_planning_ahead_of_results(model, alone, device, monkeypatch):
    """A CPU's results are ready at once, so there only this test reads tokens on the device."""
    monkeypatch.setattr(StepOutput, "is_ready", lambda self: False)
    with open_engine(model, device, kv_tokens=1100, max_step_tokens=200) as engine:
        assert engine.generate(PROMPTS, PARAMS) == alone


@pytest.mark.gate
def test_preempted_for_want_of_pages(model, device):
    prompts, params = PROMPTS[:9], SamplingParams(n=2, seed=0, max_tokens=100, top_logprobs=2)
    with open_engine(model, device) as roomy, open_engine(model, device, kv_tokens=512) as tight:
        assert tight.generate(prompts, params) == roomy.generate(prompts, params)
        assert tight.stats()["preemptions"] > 0 == roomy.stats()["preemptions"]


@pytest.mark.gate
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_preempted_at_each_step_in_turn(w0, device, prefix_cache):
    def preempt_all(core):
        for job in core.scheduler.running:
            core.scheduler.preempt(job)

    params = SamplingParams(n=2, seed=3, max_tokens=8, top_logprobs=2)
    with open_engine(w0, device) as engine:
        expected = engine.generate([random_ids(60)], params)
    with open_engine(w0, device, max_step_tokens=25, prefix_cache=prefix_cache) as engine:
        for steps in range(13):
            engine.pause()
            request = engine.submit(random_ids(60), params)
            advance(engine, steps)
            engine._loop.call(preempt_all)
            engine.resume()
            assert request.result() == expected, steps


@pytest.mark.gate
def test_resubmitted_from_a_partial_output(model, device, alone):
    prompts, params, rests = [], [], []
    for each in alone:
        cut = min(each.prompt_index, len(each.token_ids) - 1)
        prompts.append(each.prompt_ids + each.token_ids[:cut])
        original = PARAMS[each.prompt_index]
        params.append(replace(original, n=1, first_sample=each.sample_index, max_tokens=20 - cut))
        rests.append((each.token_ids[cut:], each.logprobs[cut:]))
    with open_engine(model, device) as engine:
        assert trace(engine.generate(prompts, params)) == rests


@pytest.mark.gate
@pytest.mark.parametrize("options", [{}, {"max_step_tokens": 37, "prefix_cache": False}], ids=str)
def test_scoring_returns_the_sampled_bits(model, device, alone, options):
    by_temperature = {}
    for each in alone:
        params = PARAMS[each.prompt_index]
        if params.logprob_mode != "filtered":
            temperature = 1 if params.logprob_mode == "raw" else params.temperature
            by_temperature.setdefault((temperature, params.top_logprobs), []).append(each)
    with open_engine(model, device, **options) as engine:
        for (temperature, top), group in [*by_temperature.items()] * 2:
            prompts, completions = [r.prompt_ids for r in group], [r.token_ids for r in group]
            scores = engine.logprob(prompts, completions, temperature=temperature, top_logprobs=top)
            for score, each in zip(scores, group, strict=True):
                assert score.logprobs == each.logprobs
                if top:
                    assert (score.top_ids == each.top_ids).all()
                    assert (score.top_logprobs == each.top_logprobs).all()


@pytest.fixture(scope="module")
def wide_model(device):
    """The hidden size of a real model that runs on this device."""
    hidden, heads, kv_heads, dim = (2048, 16, 8, 128) if device == "cuda" else (576, 9, 3, 64)
    return tiny_model(
        hidden_size=hidden, intermediate_size=3 * hidden, num_attention_heads=heads,
        num_key_value_heads=kv_heads, head_dim=dim, num_hidden_layers=1 + (device == "cuda"),
    )  # fmt: skip


@pytest.mark.gate
@pytest.mark.slow
def test_one_request_among_1_to_1025_rows(wide_model, device):
    params = [SamplingParams(seed=7, max_tokens=3, **each) for each in SETTINGS]
    sizes = sorted({max(1, 2**power + step) for power in range(11) for step in (-1, 0, 1)})
    options = {"max_running": 1025, "kv_tokens": 1400 * 64, "max_model_len": 128}
    with open_engine(wide_model, device, prefix_cache=False, **options) as engine:
        expected = trace(engine.generate([random_ids(63)], params[0]))
        for rows in sizes:
            prompts = [random_ids(2, seed) + [seed % 7] * (seed % 2) for seed in range(rows)]
            mixed = [replace(params[seed % len(params)], seed=seed) for seed in range(rows)]
            prompts[rows // 3], mixed[rows // 3] = random_ids(63), params[0]
            steps = engine.stats()["steps"]
            assert trace(engine.generate(prompts, mixed))[rows // 3] == expected[0], rows
            assert engine.stats()["steps"] == steps + 3


def test_the_number_of_threads(wide_model, device):
    if device != "cpu":
        pytest.skip("only a CPU computes on the host's threads")
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            with open_engine(wide_model) as engine:
                results.append(engine.generate(PROMPTS[:11], PARAMS[:11]))
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1] == results[2]


def test_control_transformers_does_differ_between_batch_sizes(wide_model, device):
    """The same comparison can fail."""
    ids = torch.tensor([random_ids(2, seed) for seed in range(1025)], device=device)
    model = type(wide_model)(wide_model.config)
    model.load_state_dict(wide_model.state_dict())
    model.to(device, torch.bfloat16 if device == "cuda" else torch.float32)
    with torch.no_grad():
        batched = model(ids).logits[:64, -1].float().log_softmax(-1)
        singly = [model(row[None]).logits[0, -1].float().log_softmax(-1) for row in ids[:64]]
    assert not torch.equal(batched, torch.stack(singly))


@pytest.mark.gate
def test_free_pages_and_padding_rows_full_of_nan(model, device, alone):
    def poison(core):
        scratch = core.worker.policy._scratch
        scratch.pool.kv.fill_(torch.nan)
        for workspace in scratch.step.attention:
            workspace.fill_(-1)  # NaN, as a float.

    with open_engine(model, device, prefix_cache=False) as engine:
        engine._loop.call(poison)
        assert engine.generate(PROMPTS, PARAMS) == alone


@pytest.mark.gate
@pytest.mark.gpu
def test_graphs_on_large_weights_and_long_shared_prompts(tmp_path):
    """Here graphs use cuBLAS, and read a group's prompt once."""
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    tiny_config(hidden_size=4096, intermediate_size=4096, **heads).save_pretrained(tmp_path)
    prompts = [random_ids(1100 + 40 * k) for k in range(16)]
    params = [SamplingParams(n=16, seed=0, max_tokens=2 + k) for k in range(16)]
    options = {"load": "random", "max_running": 256, "kv_tokens": 65_536}
    with open_engine(tmp_path, "cuda", **options) as engine:
        rollouts = engine.generate(prompts, params)
    with open_engine(tmp_path, "cuda", cuda_graphs=False, prefix_cache=False, **options) as plain:
        scores = plain.logprob([r.prompt_ids for r in rollouts], [r.token_ids for r in rollouts])
    assert [each.logprobs for each in scores] == [each.logprobs for each in rollouts]
