"""KV and recurrent states that leave the pool come back from the host, with the same bits."""

import pytest
import torch

from rollout import ModelError, SamplingParams
from rollout.engine.execution.host_pool import HostPool
from rollout.engine.execution.model_runner import ModelRunner
from rollout.engine.execution.step_output import StepOutput
from tests.tiny import open_engine, random_ids, steps_to_a_turn
from tests.variants import variant_model

ROOMY, TIGHT = {"kv_tokens": 8192}, {"kv_tokens": 448, "max_running": 3}
HOST = {"host_kv": 16 << 20}


def episodes(engine, count=12, **settings):
    """One turn at a time, so each episode's KV has left a tight pool before its next. Their
    lengths differ, so that between them they use every part of a recurrent state's rings."""
    contexts, turns = [random_ids(100 + nth) for nth in range(count)], []
    params = SamplingParams(seed=0, max_tokens=5, ignore_eos=True, **settings)
    for nth in range(2):
        for context in contexts:
            turns += engine.generate([context], params)
            context += turns[-1].token_ids + random_ids(70, nth)
    return turns


@pytest.mark.gate
@pytest.mark.parametrize(
    ("variant", "options"),
    [("qwen3", {}), ("gemma3", {"kv_dtype": "fp8"}), ("qwen3.5-moe", {})],
)
def test_a_next_turn_hits_as_in_a_pool_that_kept_everything(device, variant, options):
    model, settings = variant_model(variant), {"return_experts": "moe" in variant}
    with open_engine(model, device, **ROOMY, **options) as engine:
        expected = episodes(engine, **settings)
    with open_engine(model, device, **TIGHT, **HOST, **options) as engine:
        found, stats = episodes(engine, **settings), engine.stats()
    assert found == expected
    assert [each.cached_tokens for each in found] == [each.cached_tokens for each in expected]
    assert stats["restored_tokens"] >= 8 * 64
    assert stats["recomputed_tokens"] == stats["kv_tokens_used"] == 0


@pytest.mark.gate
@pytest.mark.parametrize("variant", ["qwen3", "qwen3.5"])
def test_a_preempted_sample_is_not_computed_again(device, variant, monkeypatch):
    """Each turn is committed before the next is planned, so a GPU preempts where a CPU does: at the
    end of a page. With a turn in flight, the part of a page that is left would be computed."""
    monkeypatch.setattr(StepOutput, "is_ready", lambda self: self.wait() or True)
    prompts = [random_ids(120, seed) for seed in range(3)]
    params, results, stats = SamplingParams(seed=0, max_tokens=150, ignore_eos=True), [], []
    for host in ({}, HOST):
        with open_engine(variant_model(variant), device, **TIGHT, **host) as engine:
            results.append(engine.generate(prompts, params))
            stats.append(engine.stats())
    assert results[0] == results[1]
    assert stats[0]["recomputed_tokens"] >= stats[1]["restored_tokens"] > 0
    assert stats[1]["recomputed_tokens"] == 0


@pytest.mark.gpu
@pytest.mark.gate
@pytest.mark.parametrize("variant", ["qwen3", "qwen3.5"])
@pytest.mark.parametrize("late", ["copies", "steps"])
def test_neither_stream_overtakes_the_other(variant, late, monkeypatch):
    """A tiny model's steps and copies end before the host launches more, which would hide a
    missing wait between them. So one of the two streams is held up."""
    owner, method, gpu_cycles = {
        "copies": (HostPool, "_copy", 100_000_000),
        "steps": (ModelRunner, "_run_model", 10_000_000),
    }[late]
    model, launch = variant_model(variant), getattr(owner, method)

    def held_up(*arguments):
        torch.cuda._sleep(gpu_cycles)
        return launch(*arguments)

    def two_turns(engine):
        params = SamplingParams(seed=0, max_tokens=20, ignore_eos=True)
        first = engine.generate([random_ids(120, seed) for seed in range(8)], params)
        contexts = [each.prompt_ids + each.token_ids + random_ids(40) for each in first]
        return first + engine.generate(contexts, params)

    with open_engine(model, "cuda", **ROOMY) as engine:
        expected = two_turns(engine)
    with open_engine(model, "cuda", **TIGHT, **HOST) as engine:
        monkeypatch.setattr(owner, method, held_up)
        assert two_turns(engine) == expected
        assert engine.stats()["restored_tokens"] >= 8 * 64


def test_a_preempted_sample_waits_until_it_has_room_to_grow(w0, monkeypatch):
    """With a turn in flight, it has not yet drawn the token that needs the next page."""
    monkeypatch.setattr(StepOutput, "is_ready", lambda self: False)
    prompts = [random_ids(120, seed) for seed in range(3)]
    with steps_to_a_turn(1), open_engine(w0, **TIGHT) as engine:
        engine.generate(prompts, SamplingParams(seed=0, max_tokens=150, ignore_eos=True))
        assert 0 < engine.stats()["preemptions"] <= 3


def test_an_update_empties_it(device, w0, w1):
    with open_engine(w1, device, **ROOMY) as engine:
        expected = [(each.logprobs, each.cached_tokens) for each in episodes(engine, 5)]
    with open_engine(w0, device, **TIGHT, **HOST) as engine:
        episodes(engine, 5)
        engine.update_weights(w1)
        assert [(each.logprobs, each.cached_tokens) for each in episodes(engine, 5)] == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"host_kv": 8}, "in bytes, and must be at least 32768"),
        ({"host_kv": -1}, "host_kv"),
        ({"host_kv": 0.5}, "host_kv"),
        ({"host_kv": 1 << 60}, "exceeds this machine's"),
        (HOST | {"prefix_cache": False}, "needs prefix_cache=True"),
    ],
)
def test_a_size_that_cannot_serve_is_refused(w0, options, cause):
    with pytest.raises(ModelError, match=cause):
        open_engine(w0, **options)
