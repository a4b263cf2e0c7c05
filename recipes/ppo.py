"""PPO with a value head on the policy, so that one forward pass gives logprobs and values."""

import time
from typing import Any

import torch
from torch import Tensor

from recipes import grpo
from rollout import Engine, Rollout, train

EPOCHS, CLIP, LAMBDA, VALUE_WEIGHT = 2, 0.2, 0.95, 0.1


def logprobs_and_values(model: Any, rollouts: list[Rollout]) -> tuple[Tensor, Tensor]:
    outputs = train.forward(model, *grpo.ids_of(rollouts), hidden_states=True)
    hidden = torch.cat(outputs.hidden_states or []).float()
    return torch.cat(outputs.logprobs), model.value_head(hidden)[:, 0]


def generalised_advantages(values: Tensor, reward: float) -> Tensor:
    """Of one rollout, whose only reward comes at its end. There is no discount."""
    errors = torch.cat((values[1:], values.new_tensor([reward]))) - values
    ahead = torch.arange(len(values), device=values.device)
    weights: Tensor = (LAMBDA ** (ahead - ahead[:, None])).triu()
    return weights @ errors


def train_step(
    model: Any, optimizer: torch.optim.Optimizer, rollouts: list[Rollout], rewards: Tensor
) -> tuple[float, float]:
    """Returns the largest sampler-trainer logprob gap, and the value loss, both before the step."""
    sampled = torch.tensor([x for each in rollouts for x in each.logprobs], device=model.device)
    logprobs, values = logprobs_and_values(model, rollouts)
    by_rollout = values.detach().split([len(each.token_ids) for each in rollouts])
    advantages = torch.cat([*map(generalised_advantages, by_rollout, rewards.flatten().tolist())])
    returns = values.detach() + advantages
    before = (logprobs - sampled).abs().max().item(), advantages.square().mean().item()
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-6)
    for epoch in range(EPOCHS):
        if epoch:
            logprobs, values = logprobs_and_values(model, rollouts)
        ratio = (logprobs - sampled).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        grpo.optimise(model, optimizer, (VALUE_WEIGHT * (values - returns).square() - gain).mean())
    return before


def main() -> None:
    arguments = grpo.argument_parser(__doc__).parse_args()
    model, optimizer = grpo.load_policy(arguments.model, grpo.DEVICE)
    model.value_head = torch.nn.Linear(model.config.hidden_size, 1, device=model.device)
    for parameter in model.value_head.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer.add_param_group({"params": model.value_head.parameters(), "lr": 2e-4})
    with Engine(arguments.model, kv_tokens=16_384) as engine:
        before = grpo.held_out_reward(engine)
        for step in range(1, arguments.steps + 1):
            start = time.perf_counter()
            rollouts, rewards = grpo.sample_step(engine, step)
            seconds = time.perf_counter() - start
            gap, value_loss = train_step(model, optimizer, rollouts, rewards)
            engine.update_weights(model)  # It leaves the value head out.
            grpo.log_step(step, rollouts, rewards, seconds, gap, f", value loss {value_loss:.3f}")
        print(f"held-out reward {before:.2f} -> {grpo.held_out_reward(engine):.2f}")


if __name__ == "__main__":
    main()
