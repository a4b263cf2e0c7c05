"""GRPO that also trains a draft head on its own rollouts. The policy is the same without it."""

import time

import torch

from recipes import grpo
from rollout import Engine, train

HEAD_STEPS = 4  # For each of the policy's.


def main() -> None:
    arguments = grpo.argument_parser(__doc__).parse_args()
    model, optimizer = grpo.load_policy(arguments.model, grpo.DEVICE)
    head = train.DraftHead(model)
    head_optimizer = torch.optim.AdamW(head.parameters(), lr=1e-3, weight_decay=0)
    with Engine(arguments.model, kv_tokens=16_384, speculation=head) as engine:
        before = grpo.held_out_reward(engine)
        for step in range(1, arguments.steps + 1):
            start, accepted = time.perf_counter(), engine.stats()["accepted_tokens"]
            rollouts, rewards = grpo.sample_step(engine, step)
            seconds = time.perf_counter() - start
            accepted = engine.stats()["accepted_tokens"] - accepted
            gap = grpo.train_step(model, optimizer, rollouts, rewards)
            engine.update_weights(model)

            for part in range(HEAD_STEPS):
                loss = head(rollouts[part::HEAD_STEPS])
                grpo.optimise(head, head_optimizer, loss)
            engine.update_draft_weights(head)
            tokens = sum(len(each.token_ids) for each in rollouts)
            per_step = tokens / (tokens - accepted)
            note = f"  head loss {loss.item():.2f}  {per_step:.2f} tokens a step"
            grpo.log_step(step, rollouts, rewards, seconds, gap, note)
        print(f"held-out reward {before:.2f} -> {grpo.held_out_reward(engine):.2f}")
        print("weights", grpo.digest(engine))


if __name__ == "__main__":
    main()
