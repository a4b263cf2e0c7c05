"""GRPO that does not wait for stragglers: it aborts them, trains, and lets them go on afterwards.

More groups are submitted than a step needs, and they take each row as it comes free. A straggler
is resubmitted as its prompt plus its output so far, so its tokens come from several versions of the
weights. The clipped ratio corrects for the older ones; on the newest, the logprob gap is 0. Where a
rollout is cut depends on timing.
"""

import itertools
import random
import time
from concurrent.futures import Future, as_completed
from dataclasses import dataclass, field, replace

import torch

from recipes import grpo
from rollout import Engine, Request, Rollout, SamplingParams

GROUPS_SUBMITTED, GROUPS_PER_STEP = 9, 6


@dataclass(eq=False)
class Group:
    terms: tuple[int, int]
    seed: int
    # By sample index, as far as they got.
    rollouts: dict[int, Rollout] = field(default_factory=dict)

    @property
    def unfinished(self) -> list[int]:
        done = {index for index, each in self.rollouts.items() if each.finish_reason != "abort"}
        return [index for index in range(grpo.GROUP) if index not in done]

    def submit(self, engine: Engine, index: int) -> Request:
        params = SamplingParams(seed=self.seed, first_sample=index, max_tokens=grpo.MAX_TOKENS)
        if (so_far := self.rollouts.get(index)) is None:
            return engine.submit(grpo.PROMPT.format(*self.terms), params)
        params = replace(params, max_tokens=grpo.MAX_TOKENS - len(so_far.token_ids))
        return engine.submit(so_far.prompt_ids + so_far.token_ids, params)

    def add(self, engine: Engine, news: Rollout) -> None:
        if (so_far := self.rollouts.get(news.sample_index)) is not None:
            ids = so_far.token_ids + news.token_ids
            news = replace(
                news,
                prompt_ids=so_far.prompt_ids,
                token_ids=ids,
                logprobs=so_far.logprobs + news.logprobs,
                versions=so_far.versions + news.versions,
                text=engine.tokenizer.decode(ids, skip_special_tokens=True),
            )
        self.rollouts[news.sample_index] = news


def finish_enough(engine: Engine, groups: list[Group]) -> list[Group]:
    """Returns the first groups to finish. The others keep what they have."""
    owners: dict[Future[list[Rollout]], Group] = {
        group.submit(engine, index): group for group in groups for index in group.unfinished
    }
    for request in as_completed(owners):
        owners[request].add(engine, request.result()[0])
        if sum(not group.unfinished for group in groups) == GROUPS_PER_STEP:
            engine.abort()  # The aborted requests come through this loop too.
    return [group for group in groups if not group.unfinished][:GROUPS_PER_STEP]


def main() -> None:
    arguments = grpo.argument_parser(__doc__).parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, optimizer = grpo.load_policy(arguments.model, device)
    fresh = (Group(random.Random(seed).choice(grpo.TRAINING), seed) for seed in itertools.count(1))
    groups: list[Group] = []
    rows = GROUPS_PER_STEP * grpo.GROUP
    with Engine(arguments.model, kv_tokens=16_384, max_running=rows) as engine:
        before = grpo.held_out_reward(engine)
        for step in range(1, arguments.steps + 1):
            groups += itertools.islice(fresh, GROUPS_SUBMITTED - len(groups))
            start = time.perf_counter()
            finished = finish_enough(engine, groups)
            seconds = time.perf_counter() - start
            groups = [group for group in groups if group not in finished]

            samples = [
                (each, group.terms) for group in finished for each in group.rollouts.values()
            ]
            rollouts = [each for each, _ in samples]
            rewards = torch.tensor([grpo.reward(*each) for each in samples]).view(-1, grpo.GROUP)
            gap = grpo.train_step(model, optimizer, rollouts, rewards, version=engine.version)
            engine.update_weights(model)
            note = f", {sum(len(set(each.versions)) > 1 for each in rollouts)} continued"
            grpo.log_step(step, rollouts, rewards, seconds, gap, note)
        print(f"held-out reward {before:.2f} -> {grpo.held_out_reward(engine):.2f}")


if __name__ == "__main__":
    main()
