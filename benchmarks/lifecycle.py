"""Times what a trainer does between rollouts: pause, sleep, wake and update."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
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

    results = _pause(engine)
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


def _pause(engine: Engine) -> dict[str, float]:
    """The longest of 20 pauses of a full batch, in seconds and in that batch's steps."""
    engine.submit(list(range(512)), SamplingParams(n=256, max_tokens=4096, ignore_eos=True))
    time.sleep(0.3)
    pauses, steps = [], []
    for trial in range(20):
        before = engine.stats()["steps"]
        engine.resume()
        running = seconds(lambda: time.sleep(0.1 + trial / 1000))  # noqa: B023
        pauses.append(seconds(engine.pause))
        steps.append((running + pauses[-1]) / (engine.stats()["steps"] - before))
    engine.abort()
    engine.resume()
    in_steps = max(pause / step for pause, step in zip(pauses[1:], steps[1:], strict=True))
    return {"pause_s": max(pauses), "pause_steps": in_steps}


def _send_over_ipc(model: str, address: str, result: Connection) -> None:
    trainer = random_transformers_model(model, "cuda")
    torch.cuda.synchronize()
    with WeightSender(address, transport="ipc") as sender:
        result.send(_median(lambda: seconds(lambda: sender.send(trainer))))
