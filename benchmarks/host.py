"""Profiles the engine's thread while a batch decodes, and prints a Markdown table.

It times private functions, so unlike the suite it follows the code's structure.
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from rollout import Engine, SamplingParams
from rollout.benchmarks import systems
from rollout.engine.core import Core
from rollout.engine.execution.model_runner import ModelRunner
from rollout.engine.execution.step_output import StepOutput
from rollout.engine.scheduling.scheduler import Scheduler

_PARTS: dict[str, list[tuple[type, str]]] = {
    "Scheduling": [(Core, "_schedule")],
    "Inputs and attention's work list": [(ModelRunner, "_stage")],
    "The sampler's settings": [(ModelRunner, "_stage_draw")],
    "Graph launches": [(torch.cuda.CUDAGraph, "replay")],
    "Committing tokens": [(Scheduler, "commit_draws")],
    "waits": [(StepOutput, "wait"), (StepOutput, "wait_until_nearly_done")],
}
_WARM_STEPS, _TIMED_STEPS = 64, 192


def profile(engine: Engine, prompts: list[list[int]], samples: int) -> dict[str, float]:
    """Milliseconds a step, by part."""
    nanoseconds: Counter[str] = Counter()

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, result = time.perf_counter_ns(), function(*arguments)
            nanoseconds[part] += time.perf_counter_ns() - start
            return result

        return call

    def after(steps: int) -> tuple[int, Counter[str]]:
        while engine.stats()["steps"] < steps:
            time.sleep(0.1)
        return engine._loop.call(
            lambda core: (
                core.stats()["steps"],
                nanoseconds + Counter(whole=time.perf_counter_ns()),
            )
        )

    engine.generate(prompts, SamplingParams(max_tokens=1), progress=False)
    with ExitStack() as stack:
        for part, methods in _PARTS.items():
            for kind, name in methods:
                stack.enter_context(patch.object(kind, name, timed(part, getattr(kind, name))))
        for prompt in prompts:
            engine.submit(prompt, SamplingParams(n=samples, max_tokens=900, ignore_eos=True))
        first, before = after(engine.stats()["steps"] + _WARM_STEPS)
        last, spent = after(first + _TIMED_STEPS)
        engine.abort()
    each = {part: (spent[part] - before[part]) / 1e6 / (last - first) for part in spent}
    whole, waits = each.pop("whole"), each.pop("waits")
    rest = whole - waits - sum(each.values())
    return each | {"All else": rest, "The host": whole - waits, "The step": whole}


def print_profile(engine: Engine, vocab: int) -> None:
    rng = np.random.default_rng(0)
    one = profile(engine, rng.integers(vocab, size=(1, 4096)).tolist(), 1)
    many = profile(engine, rng.integers(vocab, size=(16, 16_000)).tolist(), 16)
    print("| Milliseconds a step | 1 row | 256 rows of 16k tokens |\n|---|---|---|")
    for part, milliseconds in one.items():
        print(f"| {part} | {milliseconds:.3f} | {many[part]:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser("python -m rollout.benchmarks.host", description=__doc__)
    parser.add_argument("model", help="as for rollout bench")
    model = systems.model_path(parser.parse_args().model)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    with closing(systems.Rollout(model, "cuda", {})) as system:
        print_profile(system.engine, system.engine.vocab_size)


if __name__ == "__main__":
    main()
