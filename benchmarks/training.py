"""Times a forward and backward pass in bfloat16, aligned and with transformers' SDPA, and checks
that the aligned model has the sampler's bits before and after optimiser steps."""

import argparse
import json
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout import Engine, SamplingParams, train
from rollout.benchmarks.lifecycle import seconds
from rollout.benchmarks.systems import model_path, random_transformers_model

_BATCHES = ((32, 512), (8, 2048), (1, 16_384))
_HEAD_ROWS = 2048  # Without blocks, transformers' float32 logits would not fit beside the rest.


def aligned_loss(model: Any, ids: Tensor) -> Tensor:
    return torch.cat(train.logprob(model, ids[:, :1], ids[:, 1:])).mean()


def plain_loss(model: Any, ids: Tensor) -> Tensor:
    ids = ids.cuda()
    hidden = model.model(ids[:, :-1], use_cache=False).last_hidden_state.flatten(0, 1)
    blocks = zip(hidden.split(_HEAD_ROWS), ids[:, 1:].flatten().split(_HEAD_ROWS), strict=True)
    return torch.stack([F.cross_entropy(model.lm_head(h).float(), t) for h, t in blocks]).mean()


def time_pass(loss: Callable[[Any, Tensor], Tensor], model: Any, ids: Tensor) -> dict[str, float]:
    def run() -> None:
        model.zero_grad()
        loss(model, ids).backward()
        torch.cuda.synchronize()

    torch.cuda.empty_cache()
    run()
    torch.cuda.reset_peak_memory_stats()
    median = statistics.median(seconds(run) for _ in range(3))
    return {"seconds": median, "peak_gib": torch.cuda.max_memory_allocated() / 2**30}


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


def main() -> None:
    parser = argparse.ArgumentParser("python -m rollout.benchmarks.training", description=__doc__)
    parser.add_argument("model", help="as for rollout bench")
    path = model_path(parser.parse_args().model)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    model = random_transformers_model(path, "cuda").train()
    for rows, length in _BATCHES:
        ids = torch.randint(model.config.vocab_size, (rows, length + 1))
        aligned = time_pass(aligned_loss, train.align(model), ids)
        plain = time_pass(plain_loss, train.unalign(model), ids)
        print(f"{rows} x {length}:", json.dumps({"aligned": aligned, "transformers": plain}))
    model.zero_grad()
    print("against the sampler:", json.dumps(changed_logprobs(model)))


if __name__ == "__main__":
    main()
