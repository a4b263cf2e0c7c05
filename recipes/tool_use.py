"""GRPO over several turns: when the model writes "47 + 85 =", a calculator answers.

With `--checkpoint`, a run that was killed goes on from its last step, to the same weights.
"""

import asyncio
import random
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recipes import grpo
from rollout import Conversation, Engine, SamplingParams, to_batch, train

SYSTEM = (
    "You have a calculator. Write a sum followed by an equals sign, as in 12 + 30 =, and it fills "
    "in the result. Use it, and then end your turn at once."
)
SUMS = random.Random(0).sample(
    [(a, b) for a in range(100, 999, 7) for b in range(100, 999, 9)], 500
)
HELD_OUT, TRAINING = SUMS[:20], SUMS[20:]
PROMPTS_PER_STEP, GROUP = 4, 6


async def play(engine: Engine, a: int, b: int, seed: int, nth: int) -> tuple[Conversation, float]:
    params = SamplingParams(max_tokens=16, stop="=", seed=seed, first_sample=nth)
    chat = engine.conversation(
        [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"What is {a} + {b}?"}]
    )
    reply = await chat.generate_async(params)
    if terms := re.search(r"(\d+) *\+ *(\d+) *=", reply.content):
        chat.add({"role": "tool", "content": f"The answer is {int(terms[1]) + int(terms[2])}."})
        reply = await chat.generate_async(params)
    return chat, grpo.reward(reply.rollout, (a, b))


async def play_all(
    engine: Engine, sums: list[tuple[int, int]], n: int, seed: int
) -> tuple[list[Conversation], Tensor]:
    played = await asyncio.gather(*(play(engine, *s, seed, nth) for s in sums for nth in range(n)))
    return [chat for chat, _ in played], torch.tensor([r for _, r in played]).view(-1, n)


def train_step(model: Any, optimizer: Any, chats: list[Conversation], weights: Tensor) -> float:
    """On the episodes that have an advantage. Returns the largest sampler-trainer logprob gap."""
    kept = weights.nonzero().flatten().tolist() or [0]
    chats, device = [chats[at] for at in kept], weights.device
    ids = [each.prompt_ids for each in chats], [each.completion_ids for each in chats]
    mask = torch.tensor([x for each in chats for x in each.loss_mask[len(each.prompt_ids) :]])
    logprobs = torch.cat(train.logprob(model, *ids))[mask.to(device)]
    batch = to_batch(chats, pad_id=0).to(device)
    advantages = weights[kept].repeat_interleave(batch.completion_mask.sum(1))
    grpo.optimise(model, optimizer, -(logprobs * advantages).mean())
    return float((logprobs.detach() - batch.logprobs[batch.completion_mask]).abs().max())


def main() -> None:
    parser = grpo.argument_parser(__doc__)
    parser.add_argument("--checkpoint", type=Path)
    arguments, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    model, optimizer = grpo.load_policy(arguments.model, device)
    with Engine(arguments.model, kv_tokens=32_768) as engine:
        before = asyncio.run(play_all(engine, HELD_OUT, 4, seed=0))[1].mean()
        if (path := arguments.checkpoint) and path.exists():
            saved = torch.load(path)
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
            engine.update_weights(model)
            engine.load_state_dict(saved[2])
        for step in range(engine.version + 1, arguments.steps + 1):
            sums = random.Random(step).sample(TRAINING, PROMPTS_PER_STEP)
            chats, rewards = asyncio.run(play_all(engine, sums, GROUP, seed=step))
            gap = train_step(model, optimizer, chats, grpo.advantages(rewards).to(device))
            engine.update_weights(model)
            if path:
                state = [each.state_dict() for each in (model, optimizer, engine)]
                torch.save(state, unfinished := path.with_suffix(".unfinished"))
                unfinished.replace(path)
            said = [each["content"] for each in chats[0].messages[2:]]
            print(
                f"step {step:2}  reward {rewards.mean():.2f}  logprob gap {gap:.2g}  {said}",
                flush=True,
            )
        after = asyncio.run(play_all(engine, HELD_OUT, 4, seed=0))[1].mean()
        print(f"held-out reward {before:.2f} -> {after:.2f}  weights {grpo.digest(engine)}")


if __name__ == "__main__":
    main()
