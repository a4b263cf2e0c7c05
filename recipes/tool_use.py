"""GRPO over several turns: when the model writes "47 + 85 =", a calculator answers.

Each turn appends ids to the last, and nothing is tokenised twice. So the engine finds the earlier
turns in its KV cache, and the trainer scores exactly what was sampled. The calculator's tokens are
masked out of the loss.
"""

import random
import re
import time
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from recipes import grpo
from rollout import Engine, Rollout, SamplingParams

SYSTEM = (
    "<|im_start|>system\nYou have a calculator. Write a sum followed by an equals sign, as in "
    "12 + 30 =, and it fills in the result. Use it, and then end your turn at once.<|im_end|>\n"
)
SUMS = random.Random(0).sample(
    [(a, b) for a in range(100, 1000, 7) for b in range(100, 1000, 9)], 500
)
HELD_OUT, TRAINING = SUMS[:20], SUMS[20:]
PROMPTS_PER_STEP, GROUP, MAX_TURNS, TURN_TOKENS = 4, 6, 3, 16


@dataclass
class Episode:
    rollout: Rollout  # All its turns, and the tool's answers between them.
    mask: list[bool]
    later_turns: list[Rollout] = field(default_factory=list)

    def add_turn(self, answer: list[int], turn: Rollout, text: str) -> None:
        so_far = self.rollout
        self.rollout = replace(
            turn,
            prompt_ids=so_far.prompt_ids,
            token_ids=so_far.token_ids + answer + turn.token_ids,
            logprobs=so_far.logprobs + [0.0] * len(answer) + turn.logprobs,
            versions=so_far.versions + [-1] * len(answer) + turn.versions,
            text=f"{so_far.text}{text}{turn.text}",
        )
        self.mask += [False] * len(answer) + [True] * len(turn.token_ids)
        self.later_turns.append(turn)


def calculator(text: str) -> str:
    terms = re.search(r"(\d+) *\+ *(\d+) *=\W*$", text)
    return f" {int(terms[1]) + int(terms[2])}" if terms else " ?"


def play(
    engine: Engine, sums: list[tuple[int, int]], n: int, seed: int
) -> tuple[list[Episode], Tensor]:
    params = SamplingParams(max_tokens=TURN_TOKENS, stop="=", seed=seed)
    prompts = [SYSTEM + grpo.PROMPT.format(*terms) for terms in sums]
    first_turns = engine.generate(prompts, replace(params, n=n), progress=False)
    episodes = [Episode(turn, [True] * len(turn.token_ids)) for turn in first_turns]
    for _ in range(MAX_TURNS - 1):
        calling = [each for each in episodes if each.rollout.stop_reason == "="]
        texts = [calculator(each.rollout.text or "") for each in calling]
        answers = [engine.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        histories = [
            each.rollout.prompt_ids + each.rollout.token_ids + answer
            for each, answer in zip(calling, answers, strict=True)
        ]
        settings = [replace(params, first_sample=each.rollout.sample_index) for each in calling]
        turns = engine.generate(histories, settings, progress=False)
        for episode, answer, turn, text in zip(calling, answers, turns, texts, strict=True):
            episode.add_turn(answer, turn, text)
    rewards = [grpo.reward(each.rollout, sums[index // n]) for index, each in enumerate(episodes)]
    return episodes, torch.tensor(rewards).view(-1, n)


def main() -> None:
    arguments = grpo.parse_arguments(__doc__)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, optimizer = grpo.load_policy(arguments.model, device)
    with Engine(arguments.model, kv_tokens=32_768) as engine:
        before = play(engine, HELD_OUT, n=4, seed=0)[1].mean()
        for step in range(1, arguments.steps + 1):
            start, sums = (
                time.perf_counter(),
                random.Random(step).sample(TRAINING, PROMPTS_PER_STEP),
            )
            episodes, rewards = play(engine, sums, GROUP, seed=step)
            seconds = time.perf_counter() - start
            rollouts, masks = [each.rollout for each in episodes], [each.mask for each in episodes]
            gap = grpo.train_step(model, optimizer, rollouts, rewards, masks=masks)
            engine.update_weights(model)

            later = [turn for each in episodes for turn in each.later_turns]
            reused = sum(t.cached_tokens for t in later) / max(
                1, sum(len(t.prompt_ids) for t in later)
            )
            note = f", {len(later)} tool calls, {reused:.0%} of their KV reused"
            grpo.log_step(step, rollouts, rewards, seconds, gap, note)
        print(f"held-out reward {before:.2f} -> {play(engine, HELD_OUT, 4, seed=0)[1].mean():.2f}")


if __name__ == "__main__":
    main()
