"""The device takes several steps to a turn of the host's, and no result shows it."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise, product
from types import SimpleNamespace

import pytest

from rollout import SamplingParams
from rollout.engine import pacing
from rollout.engine.execution.model_runner import ModelRunner
from rollout.engine.execution.step_output import StepOutput
from rollout.sampling.sampler import Sampler
from tests.tiny import (
    VOCAB,
    advance,
    open_engine,
    random_ids,
    scripted_model,
    slow,
    steps_to_a_turn,
    tiny_model,
    tiny_tokenizer,
    trace,
)
from tests.variants import variant_model

ON_THE_DEVICE = [
    {},
    {"temperature": 0, "min_tokens": 30, "stop_token_ids": range(0, VOCAB, 9)},
    {"top_k": 5, "top_p": 0.9, "return_mask": True},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "logit_bias": {7: 2.0}},
    {"top_logprobs": 4, "stop_token_ids": [3, 4, 5, 6]},
    {"stop": [*"abcdefgh!"], "return_mask": True},
]
WITHOUT_A_GRAPH = [
    {"logit_bias": dict.fromkeys(range(250), 0.5), "logprob_mode": "filtered"},
    {"temperature": 0, "logprob_mode": "filtered", "top_logprobs": 2},
]


@pytest.fixture
def calls(monkeypatch):
    """Counts how often the host stages a batch, and how often it launches a turn."""
    counted = Counter()

    def count(kind, name):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *a, **k: counted.update([name]) or real(*a, **k))

    count(ModelRunner, "run"), count(Sampler, "stage"), count(ModelRunner, "sample")
    monkeypatch.setattr(StepOutput, "is_ready", lambda self: False)  # A turn stays in flight.
    return counted


@pytest.mark.gate
@pytest.mark.filterwarnings("ignore:penalties and logit_bias")
@pytest.mark.parametrize("variant", ["qwen3", "gemma3", slow("qwen3-moe")])
def test_long_turns_give_what_single_steps_give(device, variant, calls):
    """The rows cross a page and a chunk, share a prefix, and stop at different steps."""
    model, shared = variant_model(variant), random_ids(520)
    prompts = [shared, random_ids(490), [*shared, 1], random_ids(3), random_ids(60), [*shared, 2]]
    base = SamplingParams(n=2, seed=5, max_tokens=80, return_experts="moe" in variant)
    batches = [
        (prompts, [replace(base, **each) for each in ON_THE_DEVICE]),
        (prompts[3:5], [replace(base, max_tokens=30, **each) for each in WITHOUT_A_GRAPH]),
    ]
    options = {"tokenizer": tiny_tokenizer(), "max_running": 12, "prefix_cache": True}
    with steps_to_a_turn(5), open_engine(model, device, **options) as engine:
        together = [engine.generate(*each) for each in batches]
        assert calls["stage"] <= calls["run"] < calls["sample"] < engine.stats()["steps"] / 2
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampler, "can_repeat", lambda *_: False)
        with open_engine(model, device, cuda_graphs=False, **options) as engine:
            assert together == [engine.generate(*each) for each in batches]
    endings = {type(each.stop_reason) for each in together[0]}
    assert endings >= {int, type(None)}
    assert str in endings or variant == "gemma3"  # On a GPU that one draws no stop string.


def test_the_host_stages_a_batch_once_for_a_page_of_steps(device, calls):
    with steps_to_a_turn(16), open_engine(tiny_model(), device) as engine:
        engine.generate([[1], [2], [3]], SamplingParams(max_tokens=129))
        assert engine.stats()["steps"] == 129
    assert calls == {"run": 1 + 2, "stage": 1 + 2, "sample": 1 + 8}


@pytest.mark.parametrize("stop", [{"stop_token_ids": [64]}, {"stop": ["a"]}], ids=["id", "string"])
def test_steps_past_a_stop_leave_nothing_behind(device, stop, calls):
    """The stop fills a page, and the next request goes on through that page."""
    model = scripted_model({1: 2, 2: 3, 3: 4, 4: 64, 64: 9}, attention_bias=True)
    for name, parameter in model.named_parameters():
        if "self_attn" in name:
            parameter.data.normal_(0, 0.05)
    prompt, tokenizer = [*random_ids(59), 1], tiny_tokenizer()
    again = [[*prompt, 2, 3, 4, 64, 9, 9]], SamplingParams(seed=0, max_tokens=4)
    with steps_to_a_turn(16), open_engine(model, device, tokenizer=tokenizer) as engine:
        (first,) = engine.generate([prompt], SamplingParams(temperature=0, max_tokens=60, **stop))
        stats, continued = engine.stats(), engine.generate(*again)
    assert (first.token_ids, first.finish_reason) == ([2, 3, 4, 64], "stop")
    assert stats["steps"] > stats["generated_tokens"] == 4
    with open_engine(model, device, cuda_graphs=False) as fresh:
        assert trace(continued) == trace(fresh.generate(*again))


@pytest.mark.parametrize("steps", [2, 3, 16])
def test_a_stop_string_or_a_limit_anywhere_in_a_turn(steps):
    tokenizer = tiny_tokenizer()
    ids = tokenizer.encode("abcdefghé", add_special_tokens=False)
    model, stops = scripted_model(dict(pairwise(ids + ids[:1]))), ["bc", "cdefg", "hé", "éab", "ba"]
    params = [
        SamplingParams(temperature=0, stop=stop, min_tokens=least, max_tokens=most)
        for stop, least, most in product(stops, (0, 8), (9, 10, 30))
    ]
    results = []
    for each in (1, steps):
        with steps_to_a_turn(each), open_engine(model, tokenizer=tokenizer) as engine:
            rollouts = engine.generate([ids[:1]] * len(params), params)
        results.append([(r.token_ids, r.stop_reason) for r in rollouts])
    assert results[0] == results[1]
    assert {reason for _, reason in results[1]} == {*stops[:-1], None}


def test_a_new_request_joins_at_the_next_turn():
    with open_engine(tiny_model()) as engine:
        engine.pause()
        engine.submit([1, 2], SamplingParams(max_tokens=500))
        advance(engine, 3, steps_each=4)
        late = engine.submit([3], SamplingParams(max_tokens=1))
        advance(engine, 1)
        assert late.done()


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=1.0)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


@pytest.mark.parametrize(
    ("step_seconds", "longest"), [(0.001, 16), (0.006, 5), (0.014, 2), (0.05, 1)]
)
def test_turns_grow_until_they_fill_their_time_and_shrink_after_a_prefill(
    clock, step_seconds, longest
):
    pacer, lengths = pacing.TurnPacer(), []
    for _ in range(60):
        plan = SimpleNamespace(steps=pacer.steps(), resumes=True)
        pacer.launched(plan)
        launched_at, clock.seconds = clock.seconds, clock.seconds + plan.steps * step_seconds
        pacer.finished(plan, launched_at)
        lengths.append(plan.steps)
    assert (lengths[0], lengths[-1], sorted(lengths)) == (1, longest, lengths)
    pacer.launched(SimpleNamespace(steps=1, resumes=False, only_decodes=False))
    assert pacer.steps() == 1


def test_many_streams_are_served_in_rotation_and_few_at_every_turn(clock):
    pacer, served = pacing.StreamPacer(), Counter()
    for _ in range(100):
        for stream in pacer.due(list(range(250)), turn_seconds=0.049):
            clock.seconds += 0.0002
            served[stream] += 1
    assert served == dict.fromkeys(range(250), 10)
    assert sorted(pacer.due([0, 1, 2, 3], turn_seconds=0.002)) == [0, 1, 2, 3]
