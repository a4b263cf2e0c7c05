"""A pool's calls mean what an engine's do."""

import asyncio
import gc
import sys
import threading
from dataclasses import replace

import pytest
import torch

import rollout
from rollout import (
    EnginePool,
    EngineStateError,
    ModelError,
    RequestError,
    SamplingParams,
    WeightError,
    WeightSender,
)
from rollout.pool.replica import Replica
from tests.pool.replicas import columns, open_pool, processes, streamed
from tests.processes import Child
from tests.tiny import (
    fresh_probe,
    ids_of,
    open_engine,
    probe,
    random_ids,
    tiny_tokenizer,
)
from tests.variants import variant_model

pytestmark = pytest.mark.usefixtures("threads")
ENDLESS = SamplingParams(n=2, seed=3)


@pytest.fixture
def pool(threads, w0):
    with open_pool(w0, 2) as pool:
        yield pool


def test_text_stops_grammars_and_scores(w0):
    prompts = ["one", [{"role": "user", "content": "two"}], random_ids(70)]
    params = [
        SamplingParams(n=3, max_tokens=20, stop=["a", "b"], top_logprobs=2),
        SamplingParams(choices=["yes", "no"], return_mask=True),
        SamplingParams(max_tokens=9, repetition_penalty=1.3, logprob_token_ids=[4]),
    ]

    def run(engine):
        with engine:
            rollouts = engine.generate(prompts, params)
            scores = engine.logprob(*ids_of(rollouts), entropy=True, top_logprobs=3)
            attributes = engine.fingerprint, engine.max_model_len, engine.vocab_size
            return rollouts, scores, engine.logprob([[1]], [[]]), attributes

    options = {"tokenizer": tiny_tokenizer(), "seed": 5}
    assert run(open_pool(w0, 2, **options)) == run(open_engine(w0, **options))


def test_bad_input_is_refused_before_anything_runs(pool, w1):
    before = probe(pool), pool.stats()["steps"]
    with pytest.raises(RequestError, match="prompt 1 has id 9999"):
        pool.generate([[1], [9999]])
    with pytest.raises(WeightError, match=r"missing names.*lm_head"):
        pool.update_weights({n: p for n, p in w1.named_parameters() if "lm_head" not in n})
    for call, argument in ((pool.pause, "x"), (pool.sleep, 3), (pool.wake, "x")):
        with pytest.raises(RequestError):
            call(argument)
    assert (pool.version, pool.stats()["steps"]) == (0, before[1])
    assert probe(pool) == before[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"replicas": 0}, "replicas must be at least 1"),
        ({"device": "cuda:1"}, "Ray chooses"),
        ({"gpus_per_replica": 0.5}, "contradicts"),
        ({"bundles": [0]}, "placement_group"),
        ({"transport": "mail"}, "transport must be"),
        ({"max_running": 0}, "max_running must be at least 1"),
        ({"max_model_len": 10**6}, "exceeds the model's limit"),
        ({"transport": "ipc"}, "needs replicas on GPUs"),
    ],
)
def test_bad_options(w0, options, cause):
    with pytest.raises(ModelError, match=cause):
        open_pool(w0, **{"replicas": 1} | options)


def test_an_unknown_option_and_a_missing_extra(w0, monkeypatch):
    with pytest.raises(TypeError, match="replica_count"):
        EnginePool(w0, replica_count=2)
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModelError, match=r"pip install \"rollout-engine\[ray\]\""):
        EnginePool(w0)


def test_replicas_that_would_differ_are_refused(w0, monkeypatch):
    def unlike(self, spec, real=Replica.open):
        return replace(real(self, spec), fingerprint=str(id(self)))

    monkeypatch.setattr(Replica, "open", unlike)
    with pytest.raises(ModelError, match="different bits"):
        open_pool(w0, 2)


def test_groups_and_continuations_find_their_prefix(pool):
    prompts = [random_ids(200, seed) for seed in range(4)]
    first = pool.generate(prompts * 2, SamplingParams(n=2, max_tokens=4))
    assert sum(each.cached_tokens == 0 for each in first) == 4
    assert [each.replica._engine.stats()["generated_tokens"] for each in processes(pool)] == [
        32
    ] * 2
    turns = [each.prompt_ids + each.token_ids + [5] for each in first[7:0:-2]]
    assert [r.cached_tokens for r in pool.generate(turns, SamplingParams(max_tokens=1))] == [
        192
    ] * 4


def test_more_work_than_the_replicas_have_room_for(w0):
    work = [random_ids(3, seed) for seed in range(20)], SamplingParams(n=3, max_tokens=3)
    with open_pool(w0, 2, max_running=2) as pool, open_engine(w0) as engine:
        assert pool.generate(*work) == engine.generate(*work)


def test_await_abort_and_callbacks(pool):
    async def wait():
        return await pool.submit([1], SamplingParams(max_tokens=3))

    assert len(asyncio.run(wait())[0].token_ids) == 3
    request, seen = pool.submit([1], ENDLESS), []

    def wait_in_a_callback(_):
        with pytest.raises(EngineStateError, match="callback"):
            pool.stats()
        seen.append("refused")

    request.add_done_callback(wait_in_a_callback)
    next(request.stream())
    request.abort()
    assert [each.finish_reason for each in request.result()] == ["abort"] * 2
    assert streamed(request.stream()) == columns(request.result())
    others = [pool.submit([n], ENDLESS) for n in range(3)]
    pool.abort()
    assert {each.result(0)[0].finish_reason for each in others} == {"abort"}
    assert seen == ["refused"]


def test_pause_in_each_mode(pool):
    pool.pause()
    with pytest.raises(EngineStateError, match=r"resume\(\)"):
        probe(pool)
    held = pool.submit([1], SamplingParams(max_tokens=30))
    pool.pause("wait")
    assert (held.done(), pool.stats()["waiting"]) == (False, 1)
    pool.resume()
    pool.pause()
    pool.pause("wait")
    assert len(held.result(0)[0].token_ids) == 30
    pool.resume()
    next((request := pool.submit([1], ENDLESS)).stream())
    pool.pause("abort")
    assert request.result(0)[0].finish_reason == "abort"


def test_sleep_and_incomplete_weights(pool, w0, w1):
    pool.sleep()
    with pytest.raises(EngineStateError, match=r'wake\("weights"\)'):
        pool.update_weights(w1)
    pool.wake()
    assert probe(pool) == fresh_probe(w0)
    pool.sleep(level=2)
    queued = pool.submit([1], SamplingParams(max_tokens=2))
    pool.wake("weights")
    *most, last = w1.named_parameters()
    pool.update_weights(most, partial=True)
    pool.wake()
    with pytest.raises(EngineStateError, match=rf"incomplete \({last[0]}\)"):
        probe(pool)
    assert pool.update_weights([last], partial=True, version=7) == 7
    assert queued.result()[0].versions == [7, 7]
    assert probe(pool) == fresh_probe(w1)

    with pytest.raises(WeightError, match="unknown names: x"):
        pool.update_weights(iter([*w0.named_parameters(), ("x", torch.ones(1))][3:]))
    with pytest.raises(EngineStateError, match="incomplete"):
        probe(pool)
    pool.update_weights(w0)
    pool.update_weights([last], partial=True)
    assert pool.checksums() == rollout.checksums(w0.state_dict() | dict([last]), torch.float32)


def test_a_wake_that_fails_on_one_replica_wakes_none(pool, w0, monkeypatch):
    def no_room(*tags):
        raise EngineStateError("too little free memory")

    first, second = (each.replica._engine for each in processes(pool))
    pool.sleep()
    with monkeypatch.context() as patch:
        patch.setattr(second, "wake", no_room)
        with pytest.raises(EngineStateError, match="too little"):
            pool.wake()
    assert first.stats()["asleep"] == pool.stats()["asleep"] == 1
    pool.wake()
    assert probe(pool) == fresh_probe(w0)


@pytest.mark.parametrize("variant", ["llama", "phi3", "qwen3-moe", "granitemoe", "moonlight"])
def test_tied_and_fused_weights_from_a_folder(variant, tmp_path):
    (model := variant_model(variant)).save_pretrained(tmp_path)
    with open_pool(tmp_path, 1) as pool:
        assert probe(pool) == fresh_probe(model)


def test_a_sender_feeds_the_whole_pool(w1):
    with torch.inference_mode():
        pool = open_pool(w1, 2, load="empty")
    with pool, WeightSender(pool.listen(), transport="gloo") as sender:
        assert sender.send(w1) == pool.version == 1
        assert probe(pool) == fresh_probe(w1)


def test_closing_aborts_and_a_dropped_pool_closes(w0):
    before = set(threading.enumerate())
    with open_pool(w0, 2) as pool:
        next((request := pool.submit([1], ENDLESS)).stream())
    assert streamed(request.stream()) == columns(request.result(0))
    for call in (pool.stats, pool.resume, lambda: pool.submit([1]), lambda: probe(pool)):
        with pytest.raises(EngineStateError, match="closed"):
            call()
    open_pool(w0, 1)
    gc.collect()
    assert not [each for each in set(threading.enumerate()) - before if "rollout" in each.name]


@pytest.mark.slow
def test_a_trainer_sharded_over_two_ranks(w0, w1, tmp_path):
    from tests.pool.ranks import PoolRank

    with Child(PoolRank, 0, 2, tmp_path) as first, Child(PoolRank, 1, 2, tmp_path) as second:
        second.start("train")
        assert first.call("train") == [fresh_probe(w0), "refused", fresh_probe(w1)]
        second.finish()
