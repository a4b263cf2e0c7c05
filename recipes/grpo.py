"""GRPO: teaches a small chat model to answer a sum within a few tokens, instead of rambling."""

import argparse
import hashlib
import random
import re
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from rollout import Engine, Rollout, SamplingParams, to_batch, train

PROMPT = "<|im_start|>user\nWhat is {} + {}?<|im_end|>\n<|im_start|>assistant\n"
SUMS = random.Random(0).sample([(a, b) for a in range(10) for b in range(10)], 100)
HELD_OUT, TRAINING = SUMS[:20], SUMS[20:]
PROMPTS_PER_STEP, GROUP, MAX_TOKENS = 6, 8, 12
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def reward(rollout: Rollout, terms: tuple[int, int]) -> float:
    """Half for the right sum as the last number, and half for then ending the turn."""
    is_right = re.findall(r"\d+", rollout.text or "")[-1:] == [str(sum(terms))]
    return is_right * (1.0 if rollout.finish_reason == "stop" else 0.5)


def sample(
    engine: Engine, sums: list[tuple[int, int]], n: int, seed: int
) -> tuple[list[Rollout], Tensor]:
    """Returns `n` rollouts of each sum, and their rewards as [sums, n]."""
    params = SamplingParams(n=n, max_tokens=MAX_TOKENS, seed=seed)
    rollouts = engine.generate([PROMPT.format(*terms) for terms in sums], params, progress=False)
    rewards = [reward(each, sums[each.prompt_index]) for each in rollouts]
    return rollouts, torch.tensor(rewards).view(-1, n)


def sums_of_step(step: int) -> list[tuple[int, int]]:
    return random.Random(step).sample(TRAINING, PROMPTS_PER_STEP)


def sample_step(engine: Engine, step: int) -> tuple[list[Rollout], Tensor]:
    return sample(engine, sums_of_step(step), GROUP, seed=step)


def ids_of(rollouts: list[Rollout]) -> tuple[list[list[int]], list[list[int]]]:
    return [each.prompt_ids for each in rollouts], [each.token_ids for each in rollouts]


def held_out_reward(engine: Engine) -> float:
    return sample(engine, HELD_OUT, n=4, seed=0)[1].mean().item()


def advantages(rewards: Tensor) -> Tensor:
    """From [groups, samples] to one for each sample."""
    return ((rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()


def optimise(
    model: Any,
    optimizer: torch.optim.Optimizer,
    loss: Tensor,
    backward: Callable[[Tensor], object] = Tensor.backward,
) -> None:
    backward(loss)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()


def train_step(
    model: Any,
    optimizer: torch.optim.Optimizer,
    rollouts: list[Rollout],
    rewards: Tensor,
    backward: Callable[[Tensor], object] = Tensor.backward,
    version: int | None = None,
) -> float:
    """One clipped policy-gradient step. Returns the largest sampler-trainer logprob gap.

    If a `version` is given, only the tokens that it drew count for the gap.
    """
    weights = advantages(rewards)
    # A group whose rewards are all equal teaches nothing, so it is left out if others remain.
    kept = weights.nonzero().flatten().tolist() or [0]
    batch = [rollouts[index] for index in kept]
    logprobs = torch.cat(train.logprob(model, *ids_of(batch)))

    def per_token(rows: Iterable[Sequence[float]]) -> Tensor:
        return torch.tensor([value for row in rows for value in row], device=logprobs.device)

    advantage = per_token([float(weights[at])] * len(rollouts[at].token_ids) for at in kept)
    log_ratio = logprobs - per_token(each.logprobs for each in batch)
    ratio = log_ratio.exp()
    loss = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    optimise(model, optimizer, loss, backward)
    counted = per_token([version in (None, drew) for drew in each.versions] for each in batch)
    return float((log_ratio.detach() * counted).abs().max())


def plain_gap(model: Any, engine: Engine, rollouts: list[Rollout]) -> float:
    """The largest gap that transformers' own forward pass would have."""
    batch = to_batch(rollouts, pad_id=0).to(model.device)
    first = min(len(each.prompt_ids) for each in rollouts)
    targets = batch.input_ids[:, first:, None]
    train.unalign(model)
    with (
        torch.no_grad(),
        torch.autocast(model.device.type, torch.bfloat16, model.device.type == "cuda"),
    ):
        logits = model(batch.input_ids[:, :-1], logits_to_keep=targets.shape[1]).logits
    train.align(model, like=engine)
    gaps = logits.float().log_softmax(-1).gather(2, targets)[..., 0] - batch.logprobs[:, first:]
    return float(gaps[batch.completion_mask[:, first:]].abs().max())


def load_policy(name: str, device: torch.device | str) -> tuple[Any, torch.optim.Optimizer]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    train.align(model)
    return model, torch.optim.AdamW(model.parameters(), lr=2e-5, weight_decay=0, fused=True)


def log_step(
    step: int, rollouts: list[Rollout], rewards: Tensor, seconds: float, gap: float, note: str = ""
) -> None:
    speed = sum(len(each.token_ids) for each in rollouts) / seconds
    print(
        f"step {step:2}  reward {rewards.mean():.2f}  {speed:5.0f} tokens/s  "
        f"logprob gap {gap:.2g}{note}  {rollouts[0].text!r}",
        flush=True,
    )


def digest(engine: Engine) -> str:
    return hashlib.sha256(repr(engine.checksums()).encode()).hexdigest()[:16]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    return parser


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--weight-dtype", choices=["auto", "fp8"], default="auto")
    arguments = parser.parse_args()
    model, optimizer = load_policy(arguments.model, DEVICE)
    with Engine(arguments.model, kv_tokens=16_384, weight_dtype=arguments.weight_dtype) as engine:
        train.align(model, like=engine)
        before = held_out_reward(engine)
        for step in range(1, arguments.steps + 1):
            start = time.perf_counter()
            rollouts, rewards = sample_step(engine, step)
            seconds = time.perf_counter() - start
            note = f" (plain transformers {plain_gap(model, engine, rollouts):.1e})"
            gap = train_step(model, optimizer, rollouts, rewards)
            engine.update_weights(model)
            log_step(step, rollouts, rewards, seconds, gap, note)
        print(f"held-out reward {before:.2f} -> {held_out_reward(engine):.2f}")
        print("weights", digest(engine))


if __name__ == "__main__":
    main()
