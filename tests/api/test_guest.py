"""The engine is a guest in the trainer's process."""

import gc
import os
import random
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout import Engine, SamplingParams
from tests.tiny import PROBE, fresh_probe, open_engine, probe, random_ids, tiny_config, trace


def global_state():
    matmul = torch.backends.cuda.matmul
    return (
        random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),
        [state.tolist() for state in torch.cuda.get_rng_state_all()],
        torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.get_num_threads(),
        matmul.allow_bf16_reduced_precision_reduction, torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(), torch.distributed.is_initialized(),
        torch.cuda.is_available() and torch.cuda.current_stream(), dict(os.environ),
    )  # fmt: skip


def test_no_call_changes_global_state(w0, device, expected):
    before = global_state()
    with open_engine(w0, device, load="random") as engine:
        calls = [
            lambda: engine.generate([[1]], SamplingParams(max_tokens=3, top_p=0.5)),
            lambda: engine.logprob([[1]], [[2]]),
            *(engine.sleep, engine.wake, engine.checksums, engine.listen),
            lambda: engine.update_weights(w0),
        ]
        for call in calls:
            call()
            assert global_state() == before
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        assert probe(engine) == expected[0]


def test_the_callers_modes_change_no_bit(w0, w1, device, expected):
    with ExitStack() as modes:
        modes.callback(torch.set_default_dtype, torch.float32)
        torch.set_default_dtype(torch.float16)
        modes.enter_context(torch.autocast(device, torch.bfloat16))
        modes.enter_context(torch.inference_mode())
        modes.enter_context(torch.device("meta"))
        if device == "cuda":
            modes.enter_context(torch.cuda.stream(torch.cuda.Stream()))
        engine = open_engine(w0, device)
        assert probe(engine) == expected[0]
    with engine:
        engine.update_weights(w1)
        assert probe(engine) == expected[1]


def test_the_trainers_process_wide_flags_change_no_bit(w0, device, expected):
    with ExitStack() as flags:
        flags.callback(torch.set_num_threads, torch.get_num_threads())
        flags.callback(torch.use_deterministic_algorithms, False)
        flags.callback(torch.set_float32_matmul_precision, "highest")
        torch.set_num_threads(3)
        torch.use_deterministic_algorithms(True)
        torch.set_float32_matmul_precision("high")
        assert fresh_probe(w0, device, cuda_graphs=True) == expected[0]


def test_two_engines_run_at_once(w1, device, engine, expected):
    with open_engine(w1, device) as other:
        requests = [[each.submit(p, PROBE[1]) for p in PROBE[0]] for each in (engine, other)]
        for some, wanted in zip(requests, expected, strict=True):
            assert trace(rollout for request in some for rollout in request.result()) == wanted


def test_a_dropped_engine_finishes_its_requests_and_ends_its_threads(w0):
    before = set(threading.enumerate())
    engine = open_engine(w0)
    threads = set(threading.enumerate()) - before
    request = engine.submit([1], SamplingParams(max_tokens=50))
    del engine
    gc.collect()
    assert request.result()[0].finish_reason == "length"
    for thread in threads:
        thread.join(30)
    assert [thread.is_alive() for thread in threads] == [False, False]


def test_a_program_exits_without_close(tmp_path, device):
    tiny_config().save_pretrained(tmp_path)
    program = f"""if True:
        import rollout
        engine = rollout.Engine({str(tmp_path)!r}, device={device!r}, load="random", kv_tokens=4096)
        engine.listen()
        next(engine.submit([1], rollout.SamplingParams(n=9999)).stream())
    """
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=200
    )
    assert run.returncode == 0, run.stderr
    assert "Traceback" not in run.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP minds idle workers")
def test_a_cpu_engine_and_its_caller_keep_no_idle_workers_from_each_other(w0):
    def threads():
        return set(os.listdir("/proc/self/task"))

    def compute():
        torch.ones(1 << 20).exp_()

    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(3)
        engine = stack.enter_context(open_engine(w0))
        engine.stats()
        idle = threads()
        for _ in range(2):
            compute()
            assert len(threads() - idle) == 2
            engine._loop.call(lambda core: compute())
            engine.stats()
            deadline = time.monotonic() + 10  # The system lists a thread a moment past its end.
            while threads() - idle:
                assert time.monotonic() < deadline


def test_the_fingerprint_names_what_bits_depend_on(w0, engine, device):
    with open_engine(w0, device, dtype=torch.float16, cuda_graphs=False) as other:
        assert other.fingerprint != engine.fingerprint
    assert device in engine.fingerprint
    assert torch.__version__ in engine.fingerprint


@pytest.mark.gpu
def test_scoring_the_longest_sequences_fits_the_budget(tmp_path):
    """All these logits at once would take 300 GiB."""
    tiny_config(vocab_size=151_936).save_pretrained(tmp_path)
    sequences, budget = [random_ids(2047, seed, 151_936) for seed in range(256)], 2 << 30
    with Engine(tmp_path, load="random", memory=budget, cuda_graphs=False) as engine:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        scores = engine.logprob([[1]] * 256, sequences, top_logprobs=8, entropy=True)
        memory = engine._loop.call(lambda core: core.worker.memory)
        fixed = memory.weights.data.nbytes + memory.kv.data.nbytes
        assert fixed + torch.cuda.max_memory_reserved() - before <= budget
    assert [len(each.logprobs) for each in scores] == [2047] * 256


@pytest.mark.gpu
def test_steps_of_growing_sizes_and_of_every_kind_fit_the_budget(tmp_path):
    """Each step's tensors are too large for any block that the one before has freed."""
    tiny_config(vocab_size=151_936, intermediate_size=16_384).save_pretrained(tmp_path)
    budget, params = 2 << 30, SamplingParams(n=32, max_tokens=2, top_p=0.9, return_mask=True)
    with Engine(tmp_path, load="random", memory=budget, cuda_graphs=False) as engine:
        engine.sleep()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        engine.wake()
        for count in range(1, 9):
            prompts = [random_ids(1024, 10 * count + nth) for nth in range(count)]
            engine.generate(prompts, replace(params, presence_penalty=1))
            engine.logprob([[1]] * count, prompts)
        memory = engine._loop.call(lambda core: core.worker.memory)
        fixed = memory.weights.data.nbytes + memory.kv.data.nbytes
        assert fixed + torch.cuda.max_memory_reserved() - before <= budget
