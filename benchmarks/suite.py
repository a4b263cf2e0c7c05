"""Times workloads through the public API, beside any peers, and writes the results as JSON."""

import argparse
import json
import os
import platform
import time
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollout import Engine, RequestError, SamplingParams
from rollout.benchmarks import lifecycle, scaling, systems, workloads
from rollout.benchmarks.systems import MODELS, SYSTEMS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(sorted(path.name for path in MODELS.iterdir()))
    parser.add_argument("model", help=f"{names}, a hub id or a folder; only its config is read")
    parser.add_argument("--device", help="by default a GPU if there is one")
    parser.add_argument(
        "--workloads", nargs="+", choices=[*workloads.SPECS, "scaling", "lifecycle"],
        help="default: all on a GPU, and group on a CPU",
    )  # fmt: skip
    parser.add_argument("--systems", nargs="+", default=["rollout"], choices=list(SYSTEMS))
    parser.add_argument("--memory", type=float, help="the share of the GPU that an engine takes")
    parser.add_argument("--repeats", type=int, default=1, help="the median is reported")
    parser.add_argument("--output", type=Path, default=Path("benchmark.json"))


def fill_defaults(arguments: argparse.Namespace) -> None:
    arguments.device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if arguments.device == "cpu" and "lifecycle" in (arguments.workloads or ()):
        raise RequestError("the lifecycle workload needs a GPU")
    if arguments.repeats < 1:
        raise RequestError(f"--repeats must be at least 1, not {arguments.repeats}")
    if arguments.workloads is None:
        on_gpu = [*workloads.SPECS, "scaling", "lifecycle"]
        arguments.workloads = ["group"] if arguments.device == "cpu" else on_gpu


def time_workload(system: systems.System, name: str, vocab: int, repeats: int) -> dict[str, Any]:
    """Every run has fresh prompts, so the prefix cache is cold."""
    rng = np.random.default_rng(list(name.encode()))

    def run(work: workloads.Workload) -> float:
        start = time.perf_counter()
        if isinstance(work, workloads.Episodes):
            assert isinstance(system, systems.Rollout)
            done = system.play(work)
        else:
            done = (
                system.score(work) if isinstance(work, workloads.Scoring) else system.generate(work)
            )
        if done != work.tokens:
            raise SystemExit(f"{name} gave {done} tokens, not {work.tokens}")
        return time.perf_counter() - start

    warm_up = workloads.make(name, vocab, rng)
    run(warm_up.shortened())
    runs = [run(workloads.make(name, vocab, rng)) for _ in range(repeats)]
    return {"seconds": float(np.median(runs)), "tokens": warm_up.tokens, "runs": runs}


def rescore(engine: Engine, vocab: int) -> dict[str, int]:
    """How many sampled logprobs change in any bit when their tokens are scored."""
    prompts = np.random.default_rng(0).integers(vocab, size=(16, 1100)).tolist()
    params = [SamplingParams(n=16, max_tokens=4 + 3 * k, ignore_eos=True) for k in range(16)]
    rollouts = engine.generate(prompts, params, progress=False)
    scores = engine.logprob([r.prompt_ids for r in rollouts], [r.token_ids for r in rollouts])
    sampled = np.concatenate([each.logprobs for each in rollouts])
    changed = sampled != np.concatenate([each.logprobs for each in scores])
    return {"logprobs": len(changed), "changed": int(changed.sum())}


def measure(name: str, model: str, arguments: argparse.Namespace) -> dict[str, Any]:
    vocab, on_gpu = systems.text_config(model).vocab_size, arguments.device != "cpu"
    context_bytes = lifecycle.used_gpu_bytes() if on_gpu else 0
    results: dict[str, Any] = {}

    def note(key: str, value: object) -> None:
        results[key] = value
        print(f"{name} {key}: {json.dumps(value)}", flush=True)

    options = {} if arguments.memory is None else {"memory": arguments.memory}
    names = [each for each in arguments.workloads if each != "lifecycle"]
    if not name.startswith("rollout"):  # The peers' calls block, so they cannot play episodes.
        names = [each for each in names if not each.startswith("agent")]
    apart = {each: own for each in names if (own := workloads.engine_options(each))}
    start = time.perf_counter()
    with closing(SYSTEMS[name](model, arguments.device, options)) as system:
        note("start_s", time.perf_counter() - start)
        for workload in names:
            if workload == "scaling":
                note(workload, scaling.measure(system, vocab))
            elif workload not in apart:
                note(workload, time_workload(system, workload, vocab, arguments.repeats))
        if isinstance(system, systems.Rollout):
            note("fingerprint", system.engine.fingerprint)
            stats = system.engine.stats()
            note("stats", {key: stats[key] for key in ("kv_tokens", "steps", "preemptions")})
            if on_gpu:
                note("rescored", rescore(system.engine, vocab))
            if "lifecycle" in arguments.workloads:
                note("lifecycle", lifecycle.measure(system.engine, model, context_bytes))
    for workload, own in apart.items():
        with closing(SYSTEMS[name](model, arguments.device, options | own)) as system:
            note(workload, time_workload(system, workload, vocab, arguments.repeats))
    return results


def run(arguments: argparse.Namespace) -> int:
    fill_defaults(arguments)
    model = systems.model_path(arguments.model)
    installed = {each.name.lower(): each.version for each in metadata.distributions()}
    report = {
        "model": arguments.model,
        "hardware": {
            "gpu": None if arguments.device == "cpu" else torch.cuda.get_device_name(),
            "cpu_cores": os.cpu_count(),
            "platform": platform.platform(),
        },
        "versions": {"python": platform.python_version(), "cuda": torch.version.cuda}
        | {name: installed.get(name) for name in ("torch", "triton", "transformers", "vllm")},
    }
    for name in arguments.systems:
        report[name] = measure(name, model, arguments)
        arguments.output.write_text(json.dumps(report, indent=2) + "\n")
    return 0
