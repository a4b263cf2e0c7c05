"""Ctrl-C at any moment of any call leaves an engine that works, and a fork gets an error."""

import gc
import itertools
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rollout
from rollout import EngineStateError, SamplingParams
from tests.api.test_adapters import adapted
from tests.pool.replicas import open_pool
from tests.tiny import fresh_probe, open_engine, probe, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
SHORT = SamplingParams(n=2, seed=0, max_tokens=3, stop="zz")


def interrupted(call, moment=None):
    """Raises KeyboardInterrupt at this one of the moments at which Python runs signal handlers: as
    a function starts, after one in C, and during a wait. Returns the number of moments seen."""
    moments = itertools.count()

    def watch(frame, event, function):
        is_wait = event == "c_call" and function.__name__ in ("acquire", "get")
        if (is_wait or event in ("call", "c_return")) and next(moments) == moment:
            raise KeyboardInterrupt

    gc.disable()  # Or the moment could fall in another engine's finalizer.
    try:
        sys.setprofile(watch)
        call()
        sys.setprofile(None)
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(moments)


def moments(count, most, seed):
    """The first and the last, where locks and state change hands, and random ones between."""
    rng, edges = random.Random(seed), [*range(count)[:150], *range(count)[-150:]]
    return rng.choices(edges, k=most // 2) + rng.choices(range(count), k=most // 2)


@pytest.fixture(params=["engine", "pool"])
def start(request, w0, device):
    options = {"tokenizer": tiny_tokenizer(), "max_adapters": 2}
    if request.param == "engine":
        return lambda: open_engine(w0, device, **options)
    if device == "cuda":
        pytest.skip("the pool's own process does the same on either device")
    request.getfixturevalue("threads")
    return lambda: open_pool(w0, 1, **options)


def test_every_call_can_be_interrupted_and_then_repeated(start, w0, w1, device):
    weights, adapter = w1.state_dict(), adapted(w0, r=2, target_modules=["q_proj"])
    with start() as engine:

        def busy():
            engine.submit([4], SHORT)

        calls = {  # Each with what comes before it.
            "generate": (list, lambda: engine.generate("hi", SHORT)),
            "logprob": (list, lambda: engine.logprob("hi", "there")),
            "result": (list, lambda: engine.submit("hi", SHORT).result()),
            "stream": (list, lambda: list(engine.submit("hi", SHORT).stream())),
            "cancel": (list, lambda: engine.submit("hi", SHORT).cancel()),
            "update": (busy, lambda: engine.update_weights(weights)),
            "lazy update": (list, lambda: engine.update_weights(iter(weights.items()))),
            "load_adapter": (busy, lambda: engine.load_adapter("a", adapter)),
            "unload_adapter": (
                lambda: engine.load_adapter("b", adapter),
                lambda: "b" in engine.adapters and engine.unload_adapter("b"),
            ),
            "pause": (busy, engine.pause),
            "pause and wait": (busy, lambda: engine.pause("wait")),
            "pause and abort": (busy, lambda: engine.pause("abort")),
            "resume": (engine.pause, engine.resume),
            "abort": (busy, engine.abort),
            "sleep": (busy, engine.sleep),
            "wake": (engine.sleep, engine.wake),
            "stats": (busy, engine.stats),
            "checksums": (list, engine.checksums),
        }
        engine.update_weights(weights)
        wanted = engine.generate("hi", SHORT)[0].logprobs
        for name, (before, call) in calls.items():
            before(), call(), engine.wake(), engine.resume(), before()
            for moment in moments(interrupted(call), 12, name):
                engine.wake(), engine.resume(), before()
                interrupted(call, moment)
                assert torch.is_grad_enabled(), (name, moment)
                assert engine.stats()["version"] == engine.version, (name, moment)
                call()
                engine.wake(), engine.resume()
                assert engine.generate("hi", SHORT)[0].logprobs == wanted, (name, moment)
        engine.pause("wait")
        assert engine.stats()["kv_tokens_used"] == 0
        engine.resume()
        assert probe(engine) == fresh_probe(w1, device, tokenizer=tiny_tokenizer())


def test_an_interrupted_update_never_serves_a_mix(engine, w0, w1, expected):
    weights = [w0.state_dict(), w1.state_dict()]
    for moment in moments(interrupted(lambda: engine.update_weights(weights[0])), 60, 0):
        before = engine.update_weights(weights[0])
        interrupted(lambda: engine.update_weights(weights[1]), moment)
        if not engine.stats()["missing_weights"]:
            dtype = engine._lifecycle.store.dtype
            assert engine.checksums() == rollout.checksums(weights[engine.version - before], dtype)
    engine.update_weights(w1)
    assert probe(engine) == expected[1]


def our_threads():
    return {each for each in threading.enumerate() if each.name.startswith("rollout-")}


def test_an_interrupted_close_or_listen_can_be_repeated(start):
    before = our_threads()
    with start() as engine:
        engine.listen()
        counts = interrupted(engine.listen), interrupted(engine.close)
    for pair in zip(*(moments(count, 8, 0) for count in counts), strict=True):
        engine = start()
        request = engine.submit([1])
        interrupted(engine.listen, pair[0])
        interrupted(engine.close, pair[1])
        engine.close()
        assert request.result(0)[0].finish_reason in ("abort", "stop")
    for thread in our_threads() - before:
        thread.join(30)
    assert our_threads() <= before


def test_an_interrupted_start_leaves_no_thread(w0):
    before = our_threads()
    started = [open_engine(w0)]
    for moment in moments(interrupted(lambda: started.append(open_engine(w0))), 40, 0):
        interrupted(lambda: started.append(open_engine(w0)), moment)
    started.clear()
    gc.collect()
    for thread in our_threads() - before:
        thread.join(30)
    assert our_threads() <= before


def test_close_waits_whatever_its_thread_is_named(start):
    engine = start()
    before = our_threads()
    with ThreadPoolExecutor(1, "rollout-worker") as caller:
        assert caller.submit(lambda: engine.close() or before & our_threads()).result() < before
        assert not engine._loop.commands.thread.is_alive()


def test_an_updates_source_may_call_its_engine_but_not_take_its_weights(engine, w1, expected):
    def source():
        engine.pause(), engine.stats(), engine.wake(), engine.resume()
        for call in (engine.sleep, engine.checksums, lambda: engine.update_weights(w1)):
            with pytest.raises(EngineStateError, match="on this very thread"):
                call()
        yield from w1.named_parameters()

    engine.update_weights(source())
    assert probe(engine) == expected[1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_at_once_and_harms_nothing(start, w0, device):
    if device == "cuda":
        pytest.skip("CUDA itself does not survive a fork")
    with start() as engine:
        wanted = probe(engine)
        engine.pause()
        request = engine.submit([1], SHORT)
        stream = request.stream()
        calls = [
            lambda: engine.generate("x"), lambda: engine.submit("x"), lambda: engine.logprob(1, 2),
            lambda: engine.update_weights(w0), lambda: engine.load_adapter("a", w0), engine.pause,
            engine.resume, engine.abort, engine.sleep, engine.wake, engine.stats, engine.checksums,
            engine.listen, request.result, request.abort, request.__await__, lambda: next(stream),
        ]  # fmt: skip
        if (child := os.fork()) == 0:
            try:
                for call in calls:
                    with pytest.raises(EngineStateError, match="belongs to process"):
                        call()
                engine.close()
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        engine.resume()
        assert len(request.result()) == 2
        assert probe(engine) == wanted
