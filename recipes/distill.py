"""On-policy distillation: a student samples, and a larger teacher grades each of its positions."""

import time

import torch
from torch import Tensor

from recipes import grpo
from rollout import Engine, Rollout, SamplingParams, train

TOP = 32


def reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """At each position, from the logprobs of some ids. All other ids count as one."""

    def with_the_rest(logprobs: Tensor) -> Tensor:
        rest = 1 - logprobs.exp().sum(1, keepdim=True)
        return torch.cat((logprobs, rest.clamp_min(1e-6).log()), 1)

    student, teacher = with_the_rest(student), with_the_rest(teacher)
    return (student.exp() * (student - teacher)).sum(1)


def joined(arrays: list[object]) -> Tensor:
    return torch.cat([torch.as_tensor(each) for each in arrays])


def graded(
    engine: Engine, teacher: Engine, sums: list[tuple[int, int]], seed: int
) -> tuple[list[Rollout], Tensor]:
    """The student's rollouts, and the teacher's logprobs of the student's likeliest ids."""
    params = SamplingParams(n=4, max_tokens=grpo.MAX_TOKENS, seed=seed, top_logprobs=TOP)
    rollouts = engine.generate([grpo.PROMPT.format(*each) for each in sums], params, progress=False)
    scores = teacher.logprob(
        *grpo.ids_of(rollouts), logprob_token_ids=[r.top_ids for r in rollouts]
    )
    return rollouts, joined([each.chosen_logprobs for each in scores])


def held_out_kl(engine: Engine, teacher: Engine) -> float:
    rollouts, targets = graded(engine, teacher, grpo.HELD_OUT, seed=0)
    return reverse_kl(joined([each.top_logprobs for each in rollouts]), targets).mean().item()


def main() -> None:
    parser = grpo.argument_parser(__doc__)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    arguments = parser.parse_args()
    model, optimizer = grpo.load_policy(arguments.model, grpo.DEVICE)
    with (
        Engine(arguments.model, kv_tokens=16_384) as engine,
        Engine(arguments.teacher, kv_tokens=16_384) as teacher,
    ):
        before = held_out_kl(engine, teacher)
        for step in range(1, arguments.steps + 1):
            start = time.perf_counter()
            rollouts, targets = graded(engine, teacher, grpo.sums_of_step(step), seed=step)
            ids = [each.top_ids for each in rollouts]
            outputs = train.forward(model, *grpo.ids_of(rollouts), logprob_token_ids=ids)
            student = torch.cat(outputs.chosen_logprobs or [])
            loss = reverse_kl(student, targets.to(model.device)).mean()
            grpo.optimise(model, optimizer, loss)
            engine.update_weights(model)
            gap = (student.cpu() - joined([each.top_logprobs for each in rollouts])).abs().max()
            print(
                f"step {step:2}  KL {loss.item():.3f}  {time.perf_counter() - start:4.1f} s  "
                f"logprob gap {gap.item():.2g}  {rollouts[0].text!r}",
                flush=True,
            )
        print(f"held-out KL {before:.3f} -> {held_out_kl(engine, teacher):.3f}")


if __name__ == "__main__":
    main()
