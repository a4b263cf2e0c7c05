"""Times a trainer's forward and backward pass, aligned and with transformers' SDPA, and checks that
the aligned model has the sampler's bits before and after optimiser steps. With --step, it times the
parts of one whole GRPO step instead."""

import argparse
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rollout import Engine, SamplingParams, train
from rollout.benchmarks import workloads
from rollout.benchmarks.lifecycle import seconds
from rollout.benchmarks.systems import model_path, random_transformers_model
from rollout.benchmarks.workloads import Generation

_TOKENS = 16_384  # Of a pass with no shared prefix, and by default of a micro-batch.
_HEAD_ROWS = 2048  # Without blocks, transformers' float32 logits would not fit beside the rest.
_GRPO_GROUPS = 8  # So many of the workload's 32 are enough to time a pass.

Batch = list[tuple[list[int], list[int]]]
"""Prompts with their completions. Those of one prompt are side by side."""


def aligned_micro_batches(batch: Batch, tokens: int) -> Iterator[Batch]:
    """Of whole groups, in each of which the prompt counts once."""
    some, size = Batch(), 0
    for prompt, pairs in groupby(batch, lambda pair: pair[0]):
        group = list(pairs)
        own = len(prompt) + sum(len(completion) - 1 for _, completion in group)
        if some and size + own > tokens:
            yield some
            some, size = [], 0
        some, size = some + group, size + own
    yield some


def plain_micro_batches(batch: Batch, tokens: int) -> Iterator[Batch]:
    """Sorted by length, so that little of each is padding."""
    rest = sorted(batch, key=lambda pair: -len(pair[0] + pair[1]))
    while rest:
        count = max(tokens // (sum(map(len, rest[0])) - 1), 1)
        yield rest[:count]
        rest = rest[count:]


def aligned_logprobs(model: Any, batch: Batch) -> Tensor:
    return torch.cat(train.logprob(model, *zip(*batch, strict=True)))


def plain_logprobs(model: Any, batch: Batch) -> Tensor:
    """Padding on the right needs no mask, so SDPA takes its fastest kernel. The head sees only the
    completions."""
    ids = pad_sequence([torch.tensor(a + b) for a, b in batch], batch_first=True)
    starts = [row * (ids.shape[1] - 1) + len(pair[0]) - 1 for row, pair in enumerate(batch)]
    rows = torch.cat([at + torch.arange(len(b)) for at, (_, b) in zip(starts, batch, strict=True)])
    ids, rows = ids.to(model.device), rows.to(model.device)
    hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state.flatten(0, 1)[rows]
    blocks = zip(
        hidden.split(_HEAD_ROWS), ids[:, 1:].flatten()[rows].split(_HEAD_ROWS), strict=True
    )
    return -torch.cat(
        [F.cross_entropy(model.lm_head(h).float(), t, reduction="none") for h, t in blocks]
    )


def time_pass(
    logprobs: Callable[[Any, Batch], Tensor], model: Any, batches: list[Batch]
) -> dict[str, float]:
    def run() -> None:
        model.zero_grad()
        for batch in batches:
            logprobs(model, batch).mean().backward()
        _synchronize()

    torch.cuda.empty_cache()
    run()
    if on_gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    result = {"seconds": statistics.median(seconds(run) for _ in range(3))}
    return result | ({"peak_gib": torch.cuda.max_memory_allocated() / 2**30} if on_gpu else {})


def compare_passes(model: Any, shrink: int, tokens: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """In micro-batches of so many tokens."""
    rng, whole = np.random.default_rng(0), _TOKENS // shrink

    def ids(count: int) -> list[int]:
        return list(rng.integers(model.config.vocab_size, size=count).tolist())

    batches = {
        f"{rows} x {whole // rows}": [(ids(1), ids(whole // rows)) for _ in range(rows)]
        for rows in (32, 8, whole // tokens)
    }
    for name, samples in (("long_prompt", 16), ("grpo", 8 * _GRPO_GROUPS)):
        work = _workload(name, model, rng, shrink)
        batches[name] = list(zip(work.prompts, map(ids, work.lengths[:samples]), strict=False))
    for name, batch in batches.items():
        ours, theirs = (
            list(x(batch, tokens)) for x in (aligned_micro_batches, plain_micro_batches)
        )
        aligned = time_pass(aligned_logprobs, train.align(model), ours)
        plain = time_pass(plain_logprobs, train.unalign(model), theirs)
        speed_up = plain["seconds"] / aligned["seconds"]
        yield name, {"aligned": aligned, "transformers": plain, "speed_up": speed_up}
    model.zero_grad()


def time_step(model: Any, shrink: int, tokens: int) -> tuple[dict[str, float], int]:
    """Seconds for each part, and how many logprobs differed from the sampler's. The engine and the
    trainer take turns on one device, and the second step is the one that counts."""
    optimizer = torch.optim.AdamW(model.float().parameters(), lr=1e-6, fused=True)
    spent, changed, rng = defaultdict[str, float](float), 0, np.random.default_rng(0)

    @contextmanager
    def part(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        _synchronize()
        spent[name] += time.perf_counter() - start

    with Engine(model, memory=0.5, max_model_len=4096 // shrink) as engine:
        train.align(model, like=engine)
        for _ in range(2):
            spent.clear()
            work = _workload("grpo", model, rng, shrink)
            params = [SamplingParams(max_tokens=each, ignore_eos=True) for each in work.lengths]
            with part("generate"):
                rollouts = engine.generate(work.prompts, params, progress=False)
            with part("sleep"):
                engine.sleep(level=2)
            sampled = torch.tensor([x for r in rollouts for x in r.logprobs], device=model.device)
            advantages = torch.from_numpy(rng.normal(size=len(rollouts)).repeat(work.lengths))
            advantages, done = advantages.to(sampled) / work.tokens, 0
            batch = [(each.prompt_ids, each.token_ids) for each in rollouts]
            for some in aligned_micro_batches(batch, tokens):
                with part("forward"):
                    logprobs = aligned_logprobs(model, some)
                    own = slice(done, done := done + len(logprobs))
                    loss = -((logprobs - sampled[own]).exp() * advantages[own]).sum()
                with part("backward"):
                    loss.backward()
                changed += int((logprobs != sampled[own]).sum())
            with part("optimiser"):
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            with part("wake"):
                engine.wake("weights")
            with part("update"):
                engine.update_weights(model)
            with part("wake"):
                engine.wake()
    return spent, changed


def changed_logprobs(model: Any) -> dict[str, int]:
    """With float32 master weights, at three temperatures and in three sizes of micro-batch."""
    model, generator = train.align(model.float()), torch.Generator().manual_seed(0)
    prompts = [
        torch.randint(model.config.vocab_size, (length,), generator=generator)
        for length in (1, 60, 500, 1100)
    ]
    optimizer, compared, changed = torch.optim.AdamW(model.parameters(), lr=1e-4), 0, 0
    with Engine(model, kv_tokens=32_768) as engine:
        for temperature in (1.0, 0.6, 1.3):
            params = SamplingParams(n=16, max_tokens=40, temperature=temperature, ignore_eos=True)
            rollouts = engine.generate(prompts, params, progress=False)
            for start, stop in ((0, 64), (10, 35), (63, 64)):
                some = rollouts[start:stop]
                pairs = [each.prompt_ids for each in some], [each.token_ids for each in some]
                with torch.set_grad_enabled(len(some) < 64):
                    logprobs = torch.cat(train.logprob(model, *pairs, temperature=temperature))
                sampled = torch.tensor([each.logprobs for each in some]).flatten()
                compared += len(sampled)
                changed += int((logprobs.cpu() != sampled).sum())
            logprobs.mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            engine.update_weights(model)
    return {"logprobs": compared, "changed": changed}


def _workload(name: str, model: Any, rng: np.random.Generator, shrink: int) -> Generation:
    work = workloads.make(name, model.config.vocab_size, rng)
    assert isinstance(work, Generation)
    prompts = [each[: -(-len(each) // shrink)] for each in work.prompts]
    return Generation(prompts, [-(-each // shrink) for each in work.lengths])


def _synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def main() -> None:
    parser = argparse.ArgumentParser("python -m rollout.benchmarks.training", description=__doc__)
    parser.add_argument("model", help="as for rollout bench")
    parser.add_argument("--step", action="store_true", help="time one whole GRPO step")
    parser.add_argument(
        "--shrink", type=int, default=1, choices=[2**n for n in range(8)],
        help="divide every length by this, as a CPU needs",
    )  # fmt: skip
    parser.add_argument(
        "--micro-batch", type=int, default=_TOKENS, choices=[_TOKENS, _TOKENS // 2],
        help="its tokens, before --shrink",
    )  # fmt: skip
    arguments, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    model = random_transformers_model(model_path(arguments.model), device).train()
    sizes = arguments.shrink, arguments.micro_batch // arguments.shrink
    if arguments.step:
        spent, changed = time_step(model, *sizes)
        for name, each in (spent | {"the step": (whole := sum(spent.values()))}).items():
            print(f"{name:10}{each:8.3f} s{each / whole:6.0%}")
        print("logprobs that differ from the sampler's:", changed)
        return
    for name, result in compare_passes(model, *sizes):
        print(f"{name}:", json.dumps(result), flush=True)
    print("against the sampler:", json.dumps(changed_logprobs(model)))


if __name__ == "__main__":
    main()
