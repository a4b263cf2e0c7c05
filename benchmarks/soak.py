"""Runs an engine for long, and fails if it holds ever more or ends unlike a new one."""

import argparse
import asyncio
import gc
import os
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rollout import Engine, RolloutError, SamplingParams
from rollout.benchmarks.lifecycle import used_gpu_bytes
from rollout.benchmarks.systems import model_path, random_transformers_model

_REPORTS = 10
_AT_ONCE = 500


class Holdings(NamedTuple):
    driver_mib: int
    host_mib: int
    threads: int
    descriptors: int

    @classmethod
    def now(cls, device: str, engine: Engine) -> "Holdings":
        engine.stats()  # By now a CPU engine has dismissed its workers.
        gc.collect()
        own = Path("/proc/self")
        host = int((own / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        driver = 0 if device == "cpu" else used_gpu_bytes()
        return cls(driver >> 20, host >> 20, *(len(os.listdir(own / n)) for n in ("task", "fd")))


_SLACK = Holdings(driver_mib=64, host_mib=64, threads=0, descriptors=0)  # Allocators settle slowly.


def probe(engine: Engine, seed: int) -> list[tuple[list[int], list[float]]]:
    rng = np.random.default_rng(seed)
    prompts = [rng.integers(engine.vocab_size, size=size) for size in rng.integers(1, 700, 4)]
    params = SamplingParams(n=4, seed=seed, max_tokens=16, top_p=0.9)
    rollouts = engine.generate(prompts, params, progress=False)
    return [(each.token_ids, each.logprobs) for each in rollouts]


def cycles(engine: Engine, trainer: Any, count: int) -> Iterator[int]:
    """Generate, sleep, change the weights, update and wake. Every tenth sleep is of level 1."""
    for cycle in range(count):
        probe(engine, cycle)
        engine.sleep(1 if cycle % 10 == 0 else 2)
        with torch.no_grad():
            for parameter in trainer.parameters():
                parameter.mul_(1.01 if cycle % 2 else 0.99)
        engine.wake("weights")
        engine.update_weights(trainer)
        engine.wake()
        yield cycle + 1


def requests(engine: Engine, count: int, endings: Counter[str]) -> Iterator[int]:
    """Short ones of every fate: finished, streamed, aborted, cancelled, refused and failed."""
    rng = np.random.default_rng(0)
    no_id_left = dict.fromkeys(range(engine.vocab_size), -np.inf)
    usual, failing = SamplingParams(max_tokens=4), SamplingParams(logit_bias=no_id_left)
    for first in range(0, count, _AT_ONCE):
        pending: list[Future[Any]] = []
        for nth in range(first, last := min(first + _AT_ONCE, count)):
            prompt = rng.integers(engine.vocab_size, size=rng.integers(1, 9)).tolist()
            prompt += [-1] * (nth % 20 == 0)
            try:
                request = engine.submit(prompt, failing if nth % 100 == 1 else usual)
            except RolloutError:
                endings["refused"] += 1
                continue
            pending.append(request)
            if action := {2: request.abort, 3: request.cancel, 4: request.stream}.get(nth % 10):
                action()
        wait(pending)
        endings.update(
            "cancelled" if r.cancelled() else r.result()[0].finish_reason for r in pending
        )
        yield last


def episodes(engine: Engine, count: int) -> Iterator[int]:
    """Of four turns each, and together larger than the pool."""
    rng, params = np.random.default_rng(0), SamplingParams(max_tokens=8, ignore_eos=True)

    async def play() -> None:
        context: list[int] = []
        for _ in range(4):
            context += rng.integers(engine.vocab_size, size=rng.integers(50, 150)).tolist()
            context += (await engine.submit(context, params))[0].token_ids

    async def play_many(many: int) -> None:
        await asyncio.gather(*(play() for _ in range(many)))

    for first in range(0, count, _AT_ONCE):
        asyncio.run(play_many(min(_AT_ONCE, count - first)))
        yield min(first + _AT_ONCE, count)


def watch(name: str, progress: Iterator[int], count: int, device: str, engine: Engine) -> list[str]:
    """Prints a table, and returns what has grown since its first row."""
    print(f"| {name} | Driver, MiB | Host, MiB | Threads | Descriptors |\n" + "|---" * 5 + "|")
    rows: list[Holdings] = []
    for done in progress:
        if done * _REPORTS >= (len(rows) + 1) * count:
            rows.append(Holdings.now(device, engine))
            print("|", " | ".join(f"{each:,}" for each in (done, *rows[-1])), "|", flush=True)
    growth = zip(Holdings._fields, rows[0], rows[-1], _SLACK, strict=True)
    return [f"{field} rose from {a} to {b}" for field, a, b, slack in growth if b > a + slack]


def main() -> None:
    parser = argparse.ArgumentParser("python -m rollout.benchmarks.soak", description=__doc__)
    parser.add_argument("model", help="as for rollout bench")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cycles", type=int, default=200)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--episodes", type=int, default=5000)
    parser.add_argument("--kv-tokens", type=int, default=32_768)
    parser.add_argument("--host-kv", type=int, default=32 << 20)
    arguments = parser.parse_args()
    device, faults, endings = arguments.device, [], Counter[str]()
    trainer = random_transformers_model(model_path(arguments.model), device)
    sizes = {"kv_tokens": arguments.kv_tokens, "host_kv": arguments.host_kv}
    with Engine(trainer, device=device, **sizes) as engine:
        if count := arguments.cycles:
            faults += watch("Cycles", cycles(engine, trainer, count), count, device, engine)
        if count := arguments.requests:
            faults += watch("Requests", requests(engine, count, endings), count, device, engine)
            print("Endings:", dict(endings))
        if count := arguments.episodes:
            faults += watch("Episodes", episodes(engine, count), count, device, engine)
            print("Tokens restored from the host tier:", engine.stats()["restored_tokens"])
        last = probe(engine, 0)
    with Engine(trainer, device=device, kv_tokens=arguments.kv_tokens) as engine:
        faults += ["the last rollouts differ from a new engine's"] * (probe(engine, 0) != last)
    if faults:
        raise SystemExit("; ".join(faults))
    print("Nothing grew, and the last rollouts equal a new engine's.")


if __name__ == "__main__":
    main()
