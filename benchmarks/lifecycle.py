"""Times what a trainer does between rollouts: pause, sleep, wake and update."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Literal

import torch

from rollout import Engine, SamplingParams, WeightSender
from rollout.benchmarks.systems import random_transformers_model

_REPEATS = 3


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def used_gpu_bytes() -> int:
    """As the driver counts them, for the whole card."""
    free, total = torch.cuda.mem_get_info()
    return total - free


def measure(engine: Engine, model: str, context_bytes: int) -> dict[str, float]:
    """`context_bytes` is what the card held, with a CUDA context, before the engine started."""

    def nap(level: Literal[1, 2]) -> float:
        return seconds(lambda: engine.sleep(level)) + seconds(engine.wake)

    results = measure_promptness(engine)
    results["first_level_1_sleep_s"] = seconds(engine.sleep)
    results["asleep_beyond_context_gib"] = (used_gpu_bytes() - context_bytes) / 2**30
    engine.wake()
    results["level_1_sleep_and_wake_s"] = _median(lambda: nap(1))
    results["level_2_sleep_and_wake_s"] = _median(lambda: nap(2))

    engine.sleep(2)
    engine.wake("weights")  # The trainer's copy takes the KV pool's place.
    trainer = random_transformers_model(model, "cuda")
    torch.cuda.synchronize()
    results["update_in_process_s"] = _median(
        lambda: seconds(lambda: engine.update_weights(trainer))
    )
    trainer.to("meta")
    torch.cuda.empty_cache()

    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    sender = context.Process(target=_send_over_ipc, args=(model, engine.listen(), theirs))
    sender.start()
    theirs.close()
    results["update_over_ipc_s"] = ours.recv()
    sender.join()
    engine.wake()
    return results


def _median(trial: Callable[[], float]) -> float:
    return statistics.median(trial() for _ in range(_REPEATS))


def measure_promptness(engine: Engine) -> dict[str, float]:
    """The longest of 10 pauses, of 10 aborts, and of 10 waits for a new request's first token, each
    while a full batch decodes."""
    endless, brief = SamplingParams(max_tokens=4096, ignore_eos=True), SamplingParams(max_tokens=1)
    requests = [engine.submit(list(range(512)), replace(endless, seed=k)) for k in range(255)]

    def abort_one() -> None:
        requests[-1].abort()
        requests.pop().result()

    calls: dict[str, Callable[[], object]] = {
        "pause_s": engine.pause,
        "first_token_s": lambda: engine.submit([1, 2, 3], brief).result(),
        "abort_s": abort_one,
    }
    longest = dict.fromkeys(calls, 0.0)
    time.sleep(0.5)
    for name, call in calls.items():
        for trial in range(10):
            time.sleep(0.15 + 0.0033 * trial)
            longest[name] = max(longest[name], seconds(call))
            engine.resume()
    engine.abort()
    return longest


def _send_over_ipc(model: str, address: str, result: Connection) -> None:
    trainer = random_transformers_model(model, "cuda")
    torch.cuda.synchronize()
    with WeightSender(address, transport="ipc") as sender:
        result.send(_median(lambda: seconds(lambda: sender.send(trainer))))
