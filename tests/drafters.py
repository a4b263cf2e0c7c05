"""Drafters that know the right answer, and so can be as good or as bad as a test likes."""

from unittest.mock import patch

import numpy as np

from rollout.engine.drafting.cost import StepCost
from rollout.engine.drafting.speculator import Speculator
from rollout.engine.scheduling.drafts import DEPTH
from tests.tiny import VOCAB, open_engine


class Oracle:
    """Drafts the tokens of some rollouts, with a share of them replaced by `wrong` ones."""

    seconds_per_depth = 0

    def __init__(self, rollouts=(), error_rate=0.0, wrong=range(VOCAB)):
        self._answers = {
            (tuple(each.prompt_ids), each.seed, each.sample_index): each.prompt_ids + each.token_ids
            for each in rollouts
        }
        self._error_rate, self._wrong, self._rows = error_rate, wrong, {}
        self._rng = np.random.default_rng(0)

    def follow(self, plan):
        for row, sample, _ in plan.new_samples():
            key = tuple(sample.prompt.tolist()), sample.seed, sample.sample_index
            self._rows[row] = self._answers.get(key, [])

    def learn(self, drawn, logprobs):
        pass

    def chances(self, last):
        depths = self._rng.integers(DEPTH + 1, size=(len(last.rows), 1))
        return (np.arange(DEPTH) < depths) * 0.99 ** np.arange(DEPTH)

    def draft(self, last, counts, pages):
        drafts = self._rng.choice(self._wrong, (len(counts), counts.max())).astype(np.int32)
        for line, row, position in zip(drafts, last.rows, last.positions, strict=True):
            right = self._rows[row][position + 1 : position + 1 + len(line)]
            is_right = self._rng.random(len(right)) >= self._error_rate
            line[: len(right)][is_right] = np.array(right)[is_right]
        return drafts


def fixed_costs(per_entry=0.02):
    """Within it, no engine's drafts depend on the clock. A step of one entry costs 1, and a draft
    model's or head's a tenth of that."""

    def measured(time, sizes):
        is_draft = len(sizes) == 1 or time.__name__ == "time_guess"
        return StepCost(range(1, 65), (1 + per_entry * np.arange(64)) / (10 if is_draft else 1))

    return patch.object(StepCost, "measured", measured)


def open_speculating(model, device, drafter="suffix", **options):
    """An engine to which drafts seem nearly free, as they are not with so small a model."""
    is_ours = not isinstance(drafter, Oracle)
    engine = open_engine(model, device, speculation=drafter if is_ours else "suffix", **options)

    def install(core):
        with fixed_costs(1e-3):
            core._speculator = speculator = Speculator.of(core.worker)
        speculator.drafter = speculator.drafter if is_ours else drafter
        speculator.drafter.seconds_per_depth = 1e-3

    engine._loop.call(install)
    return engine
