"""Submitting, streaming, awaiting, aborting and pausing."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

import pytest

from rollout import EngineStateError, SamplingParams
from tests.tiny import advance, open_engine, probe, random_ids, tiny_tokenizer, trace

PROMPT, PARAMS = random_ids(20), SamplingParams(n=2, seed=0, max_tokens=30)
ENDLESS = SamplingParams(n=2)


def started(engine, steps=6, prompt=PROMPT, params=PARAMS):
    """A request some steps in, on an engine that is left paused."""
    engine.pause()
    request = engine.submit(prompt, params)
    advance(engine, steps)
    return request


def assert_begins(rollouts, whole):
    for part, full in zip(rollouts, whole, strict=True):
        count = len(part.token_ids)
        assert trace([part]) == [(full.token_ids[:count], full.logprobs[:count])]


@pytest.mark.parametrize("when", ["before", "during", "after"])
def test_a_stream_gives_the_whole_output_whenever_it_is_opened(w0, device, when):
    with open_engine(w0, device, tokenizer=tiny_tokenizer()) as engine:
        request = started(
            engine,
            {"before": 0, "during": 6, "after": 40}[when],
            params=replace(PARAMS, ignore_eos=True),
        )
        stream = request.stream()
        engine.resume()
        deltas = list(stream)
    assert list(request.stream()) == deltas
    assert len(deltas) == 2 if when == "after" else len(deltas) > 4
    for each in request.result():
        own = [delta for delta in deltas if delta.sample_index == each.sample_index]
        for name in ("token_ids", "logprobs", "versions", "text"):
            assert [x for delta in own for x in getattr(delta, name)] == list(getattr(each, name))
        assert [delta.finish_reason for delta in own] == [None] * (len(own) - 1) + ["length"]


def test_awaiting_streaming_and_cancelling_in_asyncio(engine):
    async def program():
        request = engine.submit(PROMPT, PARAMS)
        tokens = sum([len(delta.token_ids) async for delta in request.stream()])
        rollouts, again = await asyncio.gather(request, engine.submit(PROMPT, PARAMS))
        engine.pause()
        endless = engine.submit(PROMPT, ENDLESS)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(endless, 0.01)
        await asyncio.sleep(0)
        return tokens, rollouts, again, endless

    tokens, rollouts, again, endless = asyncio.run(program())
    assert endless.cancelled()
    assert engine.stats()["waiting"] == 0
    engine.resume()
    assert tokens == 60
    assert rollouts == again == engine.generate([PROMPT], PARAMS)


def test_a_request_goes_wherever_asyncio_takes_an_awaitable(engine):
    async def program():
        quick, endless = engine.submit(PROMPT, PARAMS), engine.submit([1], SamplingParams(n=999))
        both = [quick, endless, asyncio.create_task(asyncio.sleep(99))]
        done, _ = await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        assert done == {quick}
        assert await asyncio.wait([endless], timeout=0.01) == (set(), {endless})
        assert not endless._done_callbacks
        endless.abort()
        assert await asyncio.wait([quick, endless]) == ({quick, endless}, set())
        again = [engine.submit(PROMPT, PARAMS) for _ in range(4)]
        others = asyncio.shield(again[0]), asyncio.ensure_future(again[1])
        results = [await each for each in (*others, *asyncio.as_completed(again[2:]))]
        assert results == [quick.result()] * 4

    asyncio.run(program(), debug=True)  # Which refuses calls from the wrong thread.


@pytest.mark.parametrize("how", ["request", "engine", "pause"])
def test_an_abort_keeps_the_output_so_far(engine, how):
    whole = engine.generate([PROMPT], PARAMS)
    request, queued = started(engine), engine.submit(PROMPT, PARAMS)
    {"request": request.abort, "engine": engine.abort, "pause": lambda: engine.pause("abort")}[
        how
    ]()
    assert [(each.finish_reason, len(each.token_ids) >= 5) for each in request.result()] == [
        ("abort", True)
    ] * 2
    assert_begins(request.result(), whole)
    assert engine.stats()["kv_tokens_used"] == 0
    request.abort()
    engine.resume()
    assert trace(queued.result()) == (trace(whole) if how == "request" else [([], [])] * 2)


def test_a_pause_freezes_and_a_resume_goes_on(engine):
    whole = engine.generate([PROMPT], PARAMS)
    request = started(engine)
    engine.pause()
    before = engine.stats()
    for call in (lambda: engine.generate([PROMPT]), lambda: engine.logprob([[1]], [[2]])):
        with pytest.raises(EngineStateError, match=r"resume\(\)"):
            call()
    engine.sleep(), engine.wake()
    time.sleep(0.05)
    assert (engine.stats()["steps"], engine.stats()["paused"]) == (before["steps"], True)
    engine.resume(), engine.resume()
    assert request.result() == whole


def test_a_pause_lets_no_more_than_two_steps_out(engine):
    def freeze(core):
        assert len(core._in_flight) <= 2
        engine._loop._change({"paused": True})
        return core.scheduler.counters["steps"]

    engine.submit(PROMPT, SamplingParams(n=500))
    for _ in range(10):
        engine.resume()
        time.sleep(0.01)
        launched = engine._loop.post(freeze)
        engine.pause()
        assert engine.stats()["steps"] == launched.result()
        assert not engine._loop.call(lambda core: core._in_flight)


def test_a_waiting_pause_drains_only_earlier_requests(engine):
    early = engine.submit(PROMPT, replace(PARAMS, n=40))
    engine.pause("wait")
    assert {each.finish_reason for each in early.result(timeout=0)} == {"length"}
    late = engine.submit(PROMPT, PARAMS)
    engine.pause("wait")
    assert not late.done()
    engine.resume()
    assert late.result() == early.result()[:2]

    engine.sleep()
    engine.submit(PROMPT, PARAMS)
    with pytest.raises(EngineStateError, match=r"wake\(\)"):
        engine.pause("wait")
    assert not engine.stats()["paused"]


def test_an_aborted_scoring_call_says_so(engine):
    with ThreadPoolExecutor(1) as pool:
        scoring = pool.submit(engine.logprob, [[1]] * 400, [random_ids(2000)] * 400)
        while not engine.stats()["scored_tokens"]:
            time.sleep(0.001)
        engine.abort()
        with pytest.raises(EngineStateError, match="aborted"):
            scoring.result()


def test_a_callback_may_submit_but_not_wait(engine):
    outcomes = []

    def callback(_):
        try:
            engine.generate([[1]])
        except EngineStateError as error:
            outcomes.extend((error, engine.submit(PROMPT, PARAMS)))

    request = started(engine)
    request.add_done_callback(callback)
    engine.resume()
    engine.pause("wait")
    assert "callback" in str(outcomes[0])
    engine.resume()
    assert outcomes[1].result() == request.result()


@pytest.mark.parametrize("in_flight", ["recompute", "keep_kv"])
def test_an_update_in_flight(engine, w1, device, expected, in_flight):
    old = engine.generate([PROMPT], PARAMS)
    probe(engine)  # Cached under the old weights.
    request, cached = started(engine), engine.submit(random_ids(130), PARAMS)
    advance(engine, 2)
    assert engine.update_weights(w1, in_flight=in_flight) == 1
    assert engine.stats()["paused"]
    engine.resume()
    assert probe(engine) == expected[1]

    for each, before in zip(request.result(), old, strict=True):
        cut = each.versions.count(0)
        assert each.versions == [0] * cut + [1] * (30 - cut)
        assert 7 <= cut <= 8
        assert (each.token_ids[:cut], each.logprobs[:cut]) == (
            before.token_ids[:cut],
            before.logprobs[:cut],
        )
        (score,) = engine.logprob([PROMPT + each.token_ids[:cut]], [each.token_ids[cut:]])
        assert (score.logprobs == each.logprobs[cut:]) == (in_flight == "recompute")

    # Pages that a kept sequence filled after the update are still of no use to anyone.
    longer = cached.result()[0].prompt_ids + cached.result()[0].token_ids
    with open_engine(w1, device) as fresh:
        assert trace(engine.generate([longer], PARAMS)) == trace(fresh.generate([longer], PARAMS))


def test_64_requests_race_pauses_updates_and_aborts(w0, w1, device, expected):
    rng, ends = random.Random(0), []
    params = SamplingParams(seed=0, max_tokens=40)

    def submit_some(first):
        requests = []
        for seed in range(first, first + 32):
            requests.append(engine.submit(random_ids(100, seed), params))
            requests[-1].add_done_callback(ends.append)
            if rng.random() < 0.2:
                rng.choice(requests).abort()
            time.sleep(0.003)
        return requests

    def control():
        for turn, mode in enumerate(["keep", "wait", "abort"] * 2):
            engine.pause(mode)
            engine.update_weights([w0, w1][turn % 2], in_flight=["recompute", "keep_kv"][turn // 3])
            engine.resume()
            time.sleep(0.01)

    with open_engine(w0, device, kv_tokens=8 * 192) as engine, ThreadPoolExecutor(3) as pool:
        submitters, controller = pool.map(submit_some, (0, 32)), pool.submit(control)
        requests = [request for some in submitters for request in some]
        controller.result(timeout=120)
        assert not wait(requests, timeout=120).not_done
        assert engine.stats()["kv_tokens_used"] == 0
        assert sorted(map(id, ends)) == sorted(map(id, requests))
        assert {request.result()[0].finish_reason for request in requests} <= {"length", "abort"}
        assert probe(engine) == expected[1]
