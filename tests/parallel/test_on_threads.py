"""Tensor parallelism with the other ranks on threads, which start at once and can be patched."""

import threading
from unittest import mock

import pytest
import torch

import rollout
from rollout import EngineStateError, ModelError, SamplingParams, WeightError, WeightSender
from rollout.engine.execution import worker_loop
from rollout.engine.execution.forward_context import PagedContext
from rollout.engine.execution.memory import Memory
from rollout.engine.parallel import rendezvous
from tests.api.test_adapters import adapted
from tests.api.test_host_tier import HOST, ROOMY, TIGHT, episodes
from tests.api.test_interrupts import interrupted, moments
from tests.drafters import open_speculating
from tests.heads import good_head, guessable_model, widths
from tests.parallel.workload import OPTIONS, PROMPTS, answers, shardable
from tests.tiny import classifier, fresh_probe, open_engine, probe, slow, tiny_model, trace
from tests.variants import variant_model


@pytest.fixture(autouse=True)
def ranks_on_threads(monkeypatch):
    """Gives each other rank's TP group."""
    threads, tp_groups = [], []

    def start_worker(folder, rank, devices):
        tp_groups.append(rendezvous.as_worker(folder, rank, len(devices)))
        arguments = tp_groups[-1], devices[rank]
        threads.append(threading.Thread(target=worker_loop.run, args=arguments, name=f"#{rank}"))
        threads[-1].start()
        return mock.Mock(poll=lambda: None)

    monkeypatch.setattr(rendezvous, "_start_worker", start_worker)
    yield tp_groups
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()


def fail_on(monkeypatch, thread, kind, method, error):
    real = getattr(kind, method)

    def failing(*arguments):
        if threading.current_thread().name == thread:
            raise error
        return real(*arguments)

    monkeypatch.setattr(kind, method, failing)


@pytest.mark.parametrize(
    ("variant", "size"),
    [
        ("llama-biases", 4),
        slow("qwen2", 2),
        slow("gemma3", 4),
        slow("phi3", 4),
        ("qwen3-moe-some-layers", 2),
        slow("granitemoe", 4),
        slow("qwen3.5", 2),
        ("qwen3.5-moe", 2),
        slow("qwen3-next", 2),
        ("olmo3", 2),
        ("deepseek-v3", 4),
        slow("moonlight", 2),
        ("gpt-oss", 4),
        ("nemotron3", 2),
        ("gemma4-moe", 2),
    ],
)
def test_every_family_keeps_its_bits_and_its_checksums(variant, size):
    model = shardable(variant)
    with open_engine(model, tensor_parallel=size) as engine:
        assert probe(engine) == fresh_probe(model)
        assert engine.checksums() == rollout.checksums(model, torch.float32)


@pytest.mark.parametrize(("variant", "size"), [("qwen3", 4), ("qwen3.5-moe", 2)])
def test_shards_that_cut_through_fp8_blocks(variant, size):
    sizes = {"hidden_size": 160, "intermediate_size": 288, "moe_intermediate_size": 144}
    if variant == "qwen3.5-moe":  # On a shard of only four gates, some CPUs sum in another order.
        sizes["linear_num_value_heads"] = 16
    model = variant_model(variant, **sizes)
    with open_engine(model, tensor_parallel=size, weight_dtype="fp8") as engine:
        assert probe(engine) == fresh_probe(model, weight_dtype="fp8")
        assert engine.checksums() == rollout.checksums(model, torch.float32, weight_dtype="fp8")


@pytest.mark.slow
def test_each_rank_gets_its_shard_back_from_the_host_tier():
    model, results = shardable("qwen3.5"), []
    for options in (ROOMY, TIGHT | HOST | {"tensor_parallel": 2}):
        with open_engine(model, **options) as engine:
            results.append(episodes(engine))
            restored = engine.stats()["restored_tokens"]
    assert results[0] == results[1]
    assert restored > 0


def test_a_draft_head_drafts_for_every_rank():
    model, params = guessable_model("qwen3.5-moe"), SamplingParams(n=2, seed=0, max_tokens=20)
    with open_engine(model) as engine:
        expected = engine.generate(PROMPTS[:2], params)
    with open_engine(model, tensor_parallel=2, speculation=good_head(model)) as engine, widths(3):
        assert engine.generate(PROMPTS[:2], params) == expected
        assert engine.stats()["accepted_tokens"] > 0


def test_a_value_model_keeps_its_bits():
    model, pair = classifier("Token"), (PROMPTS, [[1, 2], [], [3]])
    with open_engine(model, tensor_parallel=2) as engine, open_engine(model) as alone:
        assert engine.value(*pair) == alone.value(*pair)


def test_a_rank_holds_its_share_of_the_layers_and_of_the_pool():
    def sizes(**options):
        with open_engine(tiny_model(num_hidden_layers=16), **options) as engine:
            memory = engine._loop.call(lambda core: core.worker.memory)
            return torch.tensor([len(memory.weights.data), len(memory.kv.data)])

    assert (sizes(tensor_parallel=2) < 0.55 * sizes()).all()


def test_with_adapters_fp8_a_draft_model_and_preemption(w0, w1):
    options = OPTIONS | {"dtype": "bfloat16", "kv_dtype": "fp8", "max_adapters": 2}
    options["max_model_len"] = 704
    tight = {"kv_tokens": 704, "drafter": w0, "tensor_parallel": 2}
    params = [SamplingParams(n=4, seed=0, max_tokens=45, adapter=each) for each in (None, "a", "b")]
    results = []
    for start, more in ((open_engine, {}), (open_speculating, tight)):
        with start(w0, "cpu", **options | more) as engine:
            engine.load_adapter("a", adapted(w0, 1))
            engine.sleep()
            engine.load_adapter("b", adapted(w0, 2, r=3, target_modules=["v_proj", "up_proj"]))
            engine.wake()
            results.append(engine.generate(PROMPTS, params))
            stats = engine.stats()
    assert results[0] == results[1]
    assert min(stats["accepted_tokens"], stats["preemptions"]) > 0


def test_w0_w1_w0_through_sleep_and_a_sender():
    models = [shardable("granitemoe", seed) for seed in (0, 1)]
    expected = [fresh_probe(each) for each in models]
    with open_engine(models[0], tensor_parallel=2) as engine:
        with pytest.raises(WeightError, match="unknown names"):
            engine.update_weights({"nothing": torch.ones(1)}, partial=True)
        assert probe(engine) == expected[0]
        engine.sleep(2), engine.wake("weights")
        with WeightSender(engine.listen(), transport="gloo", bucket_bytes=9000) as sender:
            sender.send(models[1])
        engine.wake()
        assert probe(engine) == expected[1]
        engine.update_weights(iter(models[0].state_dict().items()))
        engine.sleep(), engine.wake()
        assert probe(engine) == expected[0]


def test_random_weights_do_not_depend_on_the_size(w0):
    assert fresh_probe(w0, load="random", tensor_parallel=2) == fresh_probe(w0, load="random")


def test_a_wake_that_one_rank_has_no_room_for_is_refused(w0, monkeypatch):
    with open_engine(w0, tensor_parallel=4, **OPTIONS) as engine:
        before = trace(answers(engine)[0])
        engine.sleep()
        with monkeypatch.context() as patch:
            fail_on(patch, "#2", Memory, "restore", torch.OutOfMemoryError())
            with pytest.raises(EngineStateError, match="too little free memory"):
                engine.wake()
        assert engine.stats()["asleep"]
        engine.wake()
        assert trace(answers(engine)[0]) == before


@pytest.mark.parametrize(("thread", "rank"), [("#2", 2), ("rollout-engine", 0)])
def test_a_rank_that_fails_in_a_step_is_named_by_every_call(w0, monkeypatch, thread, rank):
    with open_engine(w0, tensor_parallel=4) as engine:
        fail_on(monkeypatch, thread, PagedContext, "attend", RuntimeError("a planted fault"))
        with pytest.raises(EngineStateError, match="a planted fault"):
            probe(engine)
        calls = engine.stats, engine.sleep, lambda: engine.update_weights(w0)
        for call in (*calls, lambda: probe(engine), lambda: engine.submit([1]).result()):
            with pytest.raises(EngineStateError, match=f"rank {rank} failed.*planted"):
                call()


def test_requests_that_wait_in_a_pause_fail_when_a_rank_is_lost(w0, ranks_on_threads):
    with open_engine(w0, tensor_parallel=2) as engine:
        engine.pause()
        request = engine.submit([1])
        connections = ranks_on_threads[0]._connections
        connections._send = lambda frame: None  # A rank that dies says nothing.
        connections.close("")
        with pytest.raises(EngineStateError, match="rank 1 has died"):
            request.result()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_leaves_the_engine_working_or_ended(w0):
    wanted, weights, interrupts = fresh_probe(w0), w0.state_dict(), []

    def calls():
        try:
            engine.generate([[1]], SamplingParams(seed=0, max_tokens=3))
            engine.sleep(), engine.wake(), engine.update_weights(weights), engine.checksums()
        except KeyboardInterrupt as error:
            interrupts.append(error)  # As in a handler, its frames stay alive.

    engine = open_engine(w0, tensor_parallel=2)
    calls()
    for moment in moments(interrupted(calls), 12, 0):
        interrupted(calls, moment)
        try:
            engine.wake(), engine.update_weights(weights)
        except EngineStateError:
            with engine, pytest.raises(EngineStateError, match=r"rank 0 failed.*nterrupt"):
                probe(engine)
            engine = open_engine(w0, tensor_parallel=2)
        assert probe(engine) == wanted
    engine.close()
    assert len(interrupts) >= 6


def test_a_rank_that_cannot_start_fails_the_start(w0, monkeypatch):
    fail_on(monkeypatch, "#1", Memory, "__init__", OSError())
    with pytest.raises(EngineStateError, match=r"rank 1 failed.*has no room"):
        open_engine(w0, tensor_parallel=2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tensor_parallel": 3}, "the 4 attention heads or the 2 KV heads or hidden_size=64"),
        ({"tensor_parallel": 0}, "tensor_parallel"),
        ({"tensor_parallel": "2"}, "tensor_parallel"),
        ({"tensor_parallel": 2, "device": ["cpu"]}, "must list tensor_parallel=2"),
        ({"tensor_parallel": 2, "max_model_len": 9999}, "exceeds the model's limit"),
    ],
)
def test_what_cannot_be_shared_out_is_refused(w0, options, cause):
    with pytest.raises(ModelError, match=cause):
        open_engine(w0, **options)


def test_ranks_cannot_share_a_kv_head_under_a_wide_norm():
    with pytest.raises(ModelError, match="2 KV heads of one k_norm"):
        open_engine(shardable("olmo2"), tensor_parallel=4)
