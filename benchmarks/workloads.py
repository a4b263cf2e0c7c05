"""The workloads of workloads.json, filled with random token ids."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SPECS = json.loads((Path(__file__).parent / "workloads.json").read_text())


@dataclass(frozen=True)
class Generation:
    """One request per sample, so a group's prompt is repeated. Each has an exact length."""

    prompts: list[list[int]]
    lengths: list[int]

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    def shortened(self) -> "Generation":
        """For warming up: as many requests, and the batch shrinks through every size."""
        return Generation(self.prompts, [min(each, 2 + each // 32) for each in self.lengths])


@dataclass(frozen=True)
class Scoring:
    sequences: list[list[int]]

    @property
    def tokens(self) -> int:
        return sum(len(each) - 1 for each in self.sequences)

    def shortened(self) -> "Scoring":
        return Scoring(self.sequences[:9])


@dataclass(frozen=True)
class Episodes:
    """Each submits its whole context as soon as its tool has replied."""

    prompts: list[list[int]]
    turns: list[list[tuple[int, list[int]]]]  # Of each: the tokens to draw, and the tool's reply.
    tool_seconds: float = 0  # On average.

    @property
    def tokens(self) -> int:
        return sum(length for episode in self.turns for length, _ in episode)

    def shortened(self) -> "Episodes":
        return Episodes(self.prompts, [[(2 + n // 32, r) for n, r in e[:2]] for e in self.turns])


Workload = Generation | Scoring | Episodes


def engine_options(name: str) -> dict[str, int]:
    """A workload that has any needs an engine of its own."""
    return dict(SPECS.get(name, {}).get("options", {}))


def make(name: str, vocab_size: int, rng: np.random.Generator) -> Workload:
    def ids(count: int) -> list[int]:
        return list(rng.integers(vocab_size, size=count).tolist())

    spec = SPECS[SPECS[name].get("like", name)]
    if "tasks" in spec:
        system, tasks = ids(spec["system_tokens"]), spec["tasks"]
        openings = [system + ids(spec["task_tokens"]) for _ in tasks]
        return Episodes(
            [opening for opening, task in zip(openings, tasks, strict=True) for _ in task],
            [[(n, ids(reply)) for n, reply in episode] for task in tasks for episode in task],
            SPECS[name].get("tool_seconds", 0),
        )
    if "sequences" in spec:
        return Scoring(rng.integers(vocab_size, size=(spec["sequences"], spec["tokens"])).tolist())
    groups = spec["output_tokens"]
    prompts = rng.integers(vocab_size, size=(len(groups), spec["prompt_tokens"])).tolist()
    return Generation(
        [prompt for prompt, group in zip(prompts, groups, strict=True) for _ in group],
        [length for group in groups for length in group],
    )
