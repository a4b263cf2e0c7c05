"""Priorities, and what a run says of itself: timings, totals, warnings, a trace and its state."""

import json
import logging
from collections import Counter

import pytest

from rollout import EngineStateError, RequestError, SamplingParams
from rollout.engine import recorder
from tests.pool.replicas import open_pool
from tests.tiny import open_engine, random_ids

PARAMS = SamplingParams(n=6, seed=0, max_tokens=70)


@pytest.fixture(params=["engine", "pool"])
def start(request):
    if request.param == "engine":
        return open_engine
    request.getfixturevalue("threads")
    return lambda model, **options: open_pool(model, replicas=1, **options)


def test_a_lower_priority_runs_first_and_is_preempted_last(w0, start):
    with start(w0, max_running=1) as engine:
        engine.pause()
        ended, priorities = [], [5, 0, 5, -1, 0, 2]
        for index, priority in enumerate(priorities):
            request = engine.submit([index + 1], SamplingParams(max_tokens=2), priority=priority)
            request.add_done_callback(lambda _, index=index: ended.append(index))
        engine.resume()
        engine.pause("wait")
        assert ended == [3, 1, 4, 5, 0, 2]
        with pytest.raises(RequestError, match="priority"):
            engine.submit([1], priority=0.5)
    with start(w0, kv_tokens=256, max_model_len=256) as engine:
        early = engine.submit([1], SamplingParams(seed=0, max_tokens=250))
        next(early.stream())
        late = engine.submit([2], SamplingParams(seed=0, max_tokens=250), priority=-1)
        assert late.result()[0].timing.preemptions == 0 < early.result()[0].timing.preemptions
        assert early.result() == engine.generate([[1]], SamplingParams(seed=0, max_tokens=250))


def test_timings_totals_and_the_trace_agree(w0, start, tmp_path):
    with start(w0, kv_tokens=384, max_model_len=384) as engine:
        with engine.trace(tmp_path / "trace.json"):
            rollouts = engine.generate([random_ids(100)], PARAMS)
            with pytest.raises(EngineStateError, match="already"), engine.trace(tmp_path / "b"):
                pass
        stats = engine.stats()
    timings = [each.timing for each in rollouts]
    assert all(0 < each.queued < each.first_token < each.total for each in timings)
    assert sum(each.preemptions for each in timings) == stats["preemptions"] > 0
    assert stats["finished"] == 6
    assert stats["queued_ms"] < stats["first_token_ms"] < stats["request_ms"]
    assert stats["request_ms"] <= 1 + 1000 * sum(each.total for each in timings)
    assert stats["cache_hit_percent"] == stats["cached_tokens"] // 6 > 50
    assert stats["recomputed_tokens"] > 0

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    kinds = Counter((each["name"], each["ph"]) for each in events)
    assert kinds["request", "b"] == kinds["request", "e"] == kinds["decode", "e"] == 6
    steps = sum(each["args"]["steps"] for each in events if each["ph"] == "X")
    assert steps == 0 if "replicas" in stats else stats["steps"] - 32 < steps <= stats["steps"]


def test_a_trace_that_cannot_be_written_fails_at_once(w0, tmp_path):
    with open_engine(w0) as engine:
        with pytest.raises(FileNotFoundError), engine.trace(tmp_path / "no" / "trace.json"):
            pytest.fail("the block ran")
        with engine.trace(tmp_path / "trace.json"):
            pass


@pytest.mark.parametrize(
    ("recomputed", "waited", "warned"),
    [(0, 9, []), (400, 9, []), (600, 9, ["thrashing"]), (0, 0.1, ["host sets the pace"])],
)
def test_each_warning_comes_once(caplog, recomputed, waited, warned):
    watching = recorder.Recorder(has_device=True)
    with caplog.at_level(logging.WARNING, "rollout"):
        for nth in (1, 2, 3):
            watching.waited(waited)
            counters = {"generated_tokens": 1000 * nth, "recomputed_tokens": recomputed * nth}
            watching.stepped(10, counters)
    assert len(caplog.messages) == len(warned)
    assert all(word in message for word, message in zip(warned, caplog.messages, strict=True))


@pytest.mark.parametrize(
    ("options", "max_tokens", "warns"),
    [
        ({"kv_tokens": 128}, 29, True),
        ({"kv_tokens": 128}, None, True),
        ({"kv_tokens": 128}, 28, False),
        ({"kv_tokens": 128, "max_model_len": 128}, 29, False),
    ],
)
def test_a_pool_that_cuts_samples_short_warns_once(w0, caplog, options, max_tokens, warns):
    with open_engine(w0, **options) as engine, caplog.at_level(logging.WARNING, "rollout"):
        rollouts = engine.generate([random_ids(100)], SamplingParams(n=2, max_tokens=max_tokens))
        engine.logprob([random_ids(100)], [random_ids(28)])
    assert [len(each.token_ids) for each in rollouts] == [28, 28]
    assert ["cut short at 128 tokens" in each for each in caplog.messages] == [True] * warns


@pytest.mark.parametrize("scarce", [{"kv_tokens": 128}, {"max_running": 1}], ids=str)
def test_waiting_for_the_pool_is_told_from_waiting_for_a_row(w0, start, scarce):
    with start(w0, **scarce) as engine:
        prompts = [random_ids(100, seed) for seed in range(3)]
        engine.generate(prompts, SamplingParams(max_tokens=20))
        assert (engine.stats()["pool_waits"] > 0) == ("kv_tokens" in scarce)


def test_an_engine_goes_on_from_its_state(w0, w1, start):
    unseeded = SamplingParams(n=2, max_tokens=4)
    with start(w0, seed=7) as engine:
        engine.generate([[1], [2]], unseeded)
        engine.update_weights(w1, version=40)
        state = json.loads(json.dumps(engine.state_dict()))
        expected = engine.generate([[1], [2]], unseeded)
    with start(w1) as engine:
        for odd in ({}, state | {"seeds_taken": -1}, state | {"version": "a"}, None):
            with pytest.raises(RequestError):
                engine.load_state_dict(odd)
        assert engine.state_dict() == {"seed": 0, "seeds_taken": 0, "version": 0}
        engine.load_state_dict(state)
        assert engine.generate([[1], [2]], unseeded) == expected
