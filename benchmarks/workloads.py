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


def make(name: str, vocab_size: int, rng: np.random.Generator) -> Generation | Scoring:
    spec = SPECS[name]
    if "sequences" in spec:
        return Scoring(rng.integers(vocab_size, size=(spec["sequences"], spec["tokens"])).tolist())
    groups = spec["output_tokens"]
    prompts = rng.integers(vocab_size, size=(len(groups), spec["prompt_tokens"])).tolist()
    return Generation(
        [prompt for prompt, group in zip(prompts, groups, strict=True) for _ in group],
        [length for group in groups for length in group],
    )
