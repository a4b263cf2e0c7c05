import math
import os
import signal
import threading
import time

import pytest
import torch

from rollout import (
    Engine,
    EngineStateError,
    ModelError,
    RequestError,
    SamplingParams,
)
from tests.tiny import VOCAB, open_engine, probe


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "temperature": [math.nan, math.inf, -0.1, "1", None, 1e-45],
        "top_p": [0, 1.1, math.nan],
        "min_p": [-0.1, 2],
        "top_k": [-2, 1.5],
        "n": [0, True, 2.0],
        "first_sample": [-1],
        "seed": [1.5, "a"],
        "max_tokens": [0, -1],
        "min_tokens": [-1, 11],
        "stop": [[""], [3]],
        "ignore_eos": ["no"],
        "logprob_mode": ["processed"],
        "top_logprobs": [-1],
        "logit_bias": [[1], {1: math.nan}, {1: math.inf}, {-1: 1}, {"a": 1}, {1: "2"}],
        "repetition_penalty": [0, -1, math.nan],
        "presence_penalty": [math.inf],
        "frequency_penalty": [None],
        "json_schema": ["{", [1], {"const": math.nan}, {"enum": {1}}, int],
        "regex": [b"a"],
        "choices": [[], [""], [1]],
        "thinking_budget": [-1],
        "thinking_tokens": ["</think>", (1, None)],
        "logprob_token_ids": [[-1], [1.0], [[1]]],
        "return_mask": [1],
    }.items(),
)
def test_bad_settings_are_refused_by_name(name, values):
    for value in values:
        with pytest.raises(RequestError, match=name):
            SamplingParams(**{"max_tokens": 10, name: value})


def test_settings_that_contradict_are_refused():
    with pytest.raises(RequestError, match="regex and choices"):
        SamplingParams(regex="a", choices=["a"])
    with pytest.raises(RequestError, match="drop min_tokens"):
        SamplingParams(regex="a", min_tokens=2)


def test_bad_calls_change_nothing(w0, device):
    calls = {
        "prompt 1 is empty": lambda e: e.generate([[1], []]),
        "the prompt is empty": lambda e: e.submit(""),
        "200 tokens.*max_model_len=200": lambda e: e.generate([[1], [1] * 200]),
        f"id {VOCAB} at index 1": lambda e: e.generate([[1, VOCAB]]),
        "id -1": lambda e: e.submit([-1]),
        f"id {2**32 + 1}": lambda e: e.submit([2**32 + 1]),
        "integer token ids": lambda e: e.generate([[1.0, 2.0]]),
        "flat list": lambda e: e.generate([[[1], [2, 3]]]),
        r"shape \[1, 2\]": lambda e: e.submit(torch.tensor([[1, 2]])),
        "NoneType": lambda e: e.generate(None),
        "not dict": lambda e: e.generate({"prompt": [1]}),
        "text, which needs a tokenizer": lambda e: e.generate("hello"),
        "stop string needs a tokenizer": lambda e: e.generate([[1]], SamplingParams(stop="a")),
        "stop_token_ids has id 999": lambda e: e.submit([1], SamplingParams(stop_token_ids=[999])),
        "top_logprobs=999": lambda e: e.submit([1], SamplingParams(top_logprobs=999)),
        "logit_bias has id 999": lambda e: e.submit([1], SamplingParams(logit_bias={999: 1})),
        "logprob_token_ids has id 999": lambda e: e.logprob([[1]], [[1]], logprob_token_ids=[999]),
        "2 prompts but 1 params": lambda e: e.generate([[1], [2]], [SamplingParams()]),
        "must be a SamplingParams": lambda e: e.generate([[1]], {"n": 2}),
        "1 prompts but 2 completions": lambda e: e.logprob([[1]], [[1], [2]]),
        "the completion has id": lambda e: e.logprob([[1]], [[VOCAB]]),
        "201 tokens": lambda e: e.logprob([[1]], [[1] * 200]),
        "temperature": lambda e: e.logprob([[1]], [[1]], temperature=math.nan),
        "mode": lambda e: e.pause("retract"),
        "level": lambda e: e.sleep(3),
        "kv_cache": lambda e: e.wake("kv"),
    }
    unseeded = [[1]], SamplingParams(max_tokens=5)
    options = {"max_model_len": 200}
    with open_engine(w0, device, **options) as engine, open_engine(w0, device, **options) as twin:
        for cause, call in calls.items():
            with pytest.raises(RequestError, match=cause):
                call(engine)
        assert engine.stats() == twin.stats()
        assert engine.generate(*unseeded) == twin.generate(*unseeded)


@pytest.mark.parametrize(
    "option",
    [
        {"device": "tpu"}, {"device": "cuda:99"}, {"dtype": "int8"}, {"load": "dummy"},
        {"memory": 1}, {"memory": 1.5}, {"memory": 1000}, {"kv_tokens": 0}, {"max_running": 0},
        {"max_model_len": 10**6}, {"max_model_len": 200, "kv_tokens": 128}, {"tokenizer": 3},
    ],
    ids=str,
)  # fmt: skip
def test_bad_options_are_refused_by_name(w0, option):
    threads = threading.active_count()
    with pytest.raises(ModelError, match=next(iter(option))):
        Engine(w0, **{"device": "cpu"} | option)
    assert threading.active_count() == threads


def test_things_that_are_not_models(tmp_path):
    cases = {"not a folder": tmp_path / "absent", "config.json": tmp_path, "int": 3}
    for cause, model in (cases | {"not a transformers model": torch.nn.Linear(1, 1)}).items():
        with pytest.raises(ModelError, match=cause):
            Engine(model, device="cpu")
    with pytest.raises(TypeError, match="gpu_memory_utilization"):
        Engine(tmp_path, gpu_memory_utilization=0.5)


def test_the_default_length_is_what_the_pool_can_finish(w0, device):
    with open_engine(w0, device, kv_tokens=100) as engine:
        rollouts = engine.generate([[1] * 90], SamplingParams(n=3))
        assert [len(each.token_ids) for each in rollouts] == [10] * 3


def test_ctrl_c_aborts_only_its_own_call(engine, expected, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupt():
        while engine.stats()["generated_tokens"] < 100:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    bystander = engine.submit([1], SamplingParams(max_tokens=300))
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        engine.generate([[1, 2, 3]], SamplingParams(n=2000))
    assert engine.stats()["running"] + engine.stats()["waiting"] <= 1
    assert bystander.result()[0].finish_reason == "length"
    assert probe(engine) == expected[0]


def test_a_closed_engine_says_so(engine):
    engine.pause()
    request = engine.submit([1])
    engine.close()
    engine.close()
    assert request.result()[0].finish_reason == "abort"
    calls = (engine.stats, engine.resume, engine.sleep, engine.listen, engine.checksums)
    for call in (*calls, lambda: engine.submit([1]), lambda: probe(engine)):
        with pytest.raises(EngineStateError, match="closed"):
            call()
