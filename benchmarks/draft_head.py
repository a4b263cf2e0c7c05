"""Trains a draft head for a chat model and times it, or times a step with drafts at some shape."""

import argparse
import json
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.optim.lr_scheduler import LinearLR
from transformers import AutoModelForCausalLM

from rollout import Engine, Rollout, SamplingParams, train
from rollout.benchmarks.speculation import deepen, in_parts
from rollout.benchmarks.systems import model_path
from rollout.engine.drafting.head import DraftLengths

_HELD_OUT, _BATCH, _ROWS = 64, 16, 1024
_SUBJECTS = (
    "history", "cooking", "physics", "travel", "programming", "music", "gardening", "law", "chess",
    "medicine", "economics", "poetry", "geometry", "sport", "biology", "teaching", "film", "space",
)  # fmt: skip
_TASKS = (
    "question",
    "request for a story",
    "request for a plan",
    "problem to solve",
    "essay topic",
)


def own_prompts(engine: Engine, count: int) -> list[list[dict[str, str]]]:
    """Varied and distinct, and written by the model itself."""
    asks = [f"Write one {task} about {subject}." for task in _TASKS for subject in _SUBJECTS]
    chats = [[{"role": "user", "content": random.Random(n).choice(asks)}] for n in range(count)]
    written = engine.generate(chats, SamplingParams(max_tokens=48), progress=False)
    texts = dict.fromkeys(f"{each.text}\n\nAnswer in detail." for each in written)
    return [[{"role": "user", "content": text}] for text in texts]


def fit(head: train.DraftHead, rollouts: list[Rollout], epochs: int, rate: float) -> float:
    """Returns the last epoch's loss. The rate falls to 0 in a straight line. Only the last epoch
    has drafts of several tokens, as each costs as much as the first."""
    parts = in_parts(rollouts, 4 * _BATCH)
    examples = [pair for some in parts for pair in zip(some, head.hidden_states(some), strict=True)]
    matrices, gains = ([p for p in head.parameters() if p.ndim == n] for n in (2, 1))
    optimizers = (
        torch.optim.Muon(matrices, rate, momentum=0.85, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(gains, 4 * rate, weight_decay=0),
    )
    batches, losses = -(-len(rollouts) // _BATCH), []
    schedules = [LinearLR(each, 1, 0, epochs * batches) for each in optimizers]
    for epoch in range(epochs):
        random.Random(epoch).shuffle(examples)
        for nth in range(batches):
            some, states = zip(*examples[nth::batches], strict=True)
            depth = 3 if epoch == epochs - 1 else 1
            (loss := head(some, depth=depth, hidden_states=states)).backward()
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                schedule.step()
            head.zero_grad()
            losses.append(loss.detach())
    return float(torch.stack(losses[-batches:]).mean())


@contextmanager
def fixed_drafts(count: int) -> Iterator[None]:
    with patch.object(DraftLengths, "width", lambda *_: 1 + count):
        yield


class Timing(NamedTuple):
    rollouts: list[Rollout]
    seconds: float
    steps: int
    tokens_per_step: float  # Of one row.


def timed(engine: Engine, calls: list[tuple[Any, Any]]) -> Timing:
    before, start = engine.stats(), time.perf_counter()
    rollouts = [each for call in calls for each in engine.generate(*call, progress=False)]
    seconds, after = time.perf_counter() - start, engine.stats()
    steps, accepted = (after[name] - before[name] for name in ("steps", "accepted_tokens"))
    tokens = sum(len(each.token_ids) for each in rollouts)
    return Timing(rollouts, seconds, steps, tokens / (tokens - accepted))


def on_real_weights(arguments: argparse.Namespace) -> None:
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model = train.align(model.to("cuda" if torch.cuda.is_available() else "cpu"))
    head, most = train.DraftHead(model), arguments.max_tokens
    options = {"tokenizer": arguments.model}
    with Engine(model, kv_tokens=_ROWS * (most + 128), max_running=_ROWS, **options) as engine:
        prompts = own_prompts(engine, _HELD_OUT + arguments.prompts)
        held_out, prompts = prompts[:_HELD_OUT], prompts[_HELD_OUT:]
        # In waves, because a step that admits a prompt has no CUDA graph.
        waves = [(some, SamplingParams(max_tokens=most)) for some in in_parts(prompts, _ROWS)]
        rollouts, seconds, *_ = timed(engine, waves)
    tokens, start = sum(len(each.token_ids) for each in rollouts), time.perf_counter()
    loss = fit(head, rollouts, arguments.epochs, arguments.learning_rate)
    print(f"{tokens:,} tokens sampled in {seconds:.0f} s, and learnt in ", end="")
    print(f"{time.perf_counter() - start:.0f} s to a loss of {loss:.3f}", flush=True)
    if arguments.output:
        head.save_pretrained(arguments.output)

    params = SamplingParams(seed=1, max_tokens=most)
    options["kv_tokens"] = _HELD_OUT * (most + 256)
    with Engine(model, speculation=head, **options) as engine, fixed_drafts(1):
        rollouts, *_, per_step = timed(engine, [(held_out, params)])
    overlap = np.mean([head.overlap(rollouts[n::4]) for n in range(4)])
    print(
        f"A first draft is accepted at {per_step - 1:.3f}; by rejection sampling at {overlap:.3f}"
    )

    deepen(train.unalign(model), arguments.layers)
    results: dict[int, list[Timing]] = {1: [], 8: [], 64: []}
    for speculation in (None, head):
        with Engine(model, speculation=speculation, **options) as engine:
            timed(engine, [(prompts[:8], SamplingParams(max_tokens=32))])  # It measures its costs.
            for (rows, both), calls in zip(results.items(), (4, 2, 1), strict=True):
                batches = in_parts(held_out, rows)[:calls]
                both.append(timed(engine, [(some, params) for some in batches]))
    print("| Rows | Lengths | Tokens a step | Off | On | Speed-up |\n" + "|---" * 6 + "|")
    for rows, (off, on) in results.items():
        if on.rollouts != off.rollouts:
            raise SystemExit("speculation changed the output")
        lengths = [len(each.token_ids) for each in on.rollouts]
        print(f"| {rows} | mean {np.mean(lengths):.0f}, longest {max(lengths)} |", end=" ")
        spent = " | ".join(f"{each.steps:,} steps in {each.seconds:.3g} s" for each in (off, on))
        print(f"{on.tokens_per_step:.2f} | {spent} | {off.seconds / on.seconds:.2f} |")


def step_milliseconds(engine: Engine, prompts: list[list[int]], params: SamplingParams) -> float:
    """While every row decodes, with the host's time between turns."""
    with NamedTemporaryFile() as file:
        with engine.trace(file.name):
            engine.generate(prompts, params, progress=False)
        events = json.load(file)["traceEvents"]
    turns = [each for each in events if (each["name"], each["ph"]) == ("decode", "X")]
    full = [each for each in turns if each["args"]["rows"] == len(prompts)]
    microseconds = full[-1]["ts"] + full[-1]["dur"] - full[0]["ts"]
    return float(microseconds / 1e3 / sum(each["args"]["steps"] for each in full))


def step_costs(arguments: argparse.Namespace) -> None:
    """With random weights, after prompts of 1,024 tokens; the median of three calls."""
    milliseconds: dict[int, list[float]] = {1: [], 32: []}
    params = SamplingParams(max_tokens=arguments.max_tokens, ignore_eos=True)
    for speculation in (None, "mtp"):
        options: dict[str, Any] = {
            "load": "random",
            "kv_tokens": 65_536,
            "speculation": speculation,
        }
        with Engine(model_path(arguments.model), **options) as engine, fixed_drafts(3):
            for rows, times in milliseconds.items():
                prompts = np.random.default_rng(rows).integers(engine.vocab_size, size=(rows, 1024))
                calls = [step_milliseconds(engine, prompts.tolist(), params) for _ in range(3)]
                times.append(float(np.median(calls)))
    print("| Rows | A plain step, ms | With three drafts | Ratio |\n" + "|---" * 4 + "|")
    for rows, (plain, drafting) in milliseconds.items():
        print(f"| {rows} | {plain:.2f} | {drafting:.2f} | {drafting / plain:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser("python -m rollout.benchmarks.draft_head", description=__doc__)
    parser.add_argument(
        "model", help="a hub id or a folder; with --step-costs, as for rollout bench"
    )
    parser.add_argument("--step-costs", action="store_true", help="of the model's own MTP layer")
    parser.add_argument("--prompts", type=int, default=8000, help="to train on")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=8e-3)
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=0, help="pads the model with idle ones")
    parser.add_argument("--output", help="a folder to save the trained head in")
    arguments = parser.parse_args()
    step_costs(arguments) if arguments.step_costs else on_real_weights(arguments)


if __name__ == "__main__":
    main()
