"""The suffix drafter's memory, and the choice of how much to draft."""

from types import SimpleNamespace

import numpy as np
import pytest

from rollout.engine.drafting.corpus import Corpus
from rollout.engine.drafting.cost import StepCost, worthwhile_counts
from rollout.engine.drafting.drafter import Tokens
from rollout.engine.drafting.head import DraftLengths
from rollout.engine.scheduling.drafts import DEPTH

COST = StepCost(range(1, 513), 6e-3 + 2e-5 * np.arange(1, 513), stall=7e-4)


def counts(rates, spare=256, per_depth=0.0):
    chances = np.array(rates)[:, None] ** np.arange(1, DEPTH + 1)
    return worthwhile_counts(chances, COST, spare=spare, per_depth=per_depth, stalls=1).tolist()


def test_drafts_lengthen_with_acceptance_and_shorten_with_load():
    assert counts([0.05]) == counts([0.0]) == [0]
    assert 0 < counts([0.4])[0] < counts([0.6])[0] < counts([0.95])[0] == DEPTH
    assert counts([0.5])[0] > counts([0.5] * 30)[0] > counts([0.5] * 100)[0] > 0
    assert counts([0.3] * 250) == [0] * 250
    assert counts([0.92, 0.0, 0.99], spare=10) == [1, 0, 9]
    assert 0 < counts([0.7], per_depth=1e-3)[0] < counts([0.7])[0]


def test_a_cost_is_the_least_time_seen_at_the_padded_size():
    times = iter([(9, 9), (9, 9), (9, 9), (1, 4), (1, 3), (2, 8), (2, 5), (1, 6), (1, 9)])
    cost = StepCost.measured(lambda size: next(times), [1, 16, 32])
    assert cost.seconds(np.array([1, 2, 16, 17, 32, 64])).tolist() == [4, 4, 4, 8, 8, 12]
    assert cost.stall == 2


def test_a_heads_drafts_lengthen_with_acceptance_and_context_and_shorten_with_load():
    def width(rows, runs, step_seconds=0.0):
        lengths = DraftLengths(COST, StepCost([1], [4e-4]), 512)
        plan = SimpleNamespace(rows=[1] * rows, ends=np.ones(rows), steps=1, width=1, resumes=True)
        for _ in range(30):
            lengths.note_time(plan, step_seconds)
        lengths.note_runs(np.tile(runs, 500), 4)
        return lengths.width(plan)

    assert 1 == width(1, [1]) < width(1, [1, 1, 2]) < width(1, [1, 2, 3, 4]) < width(1, [4]) == 8
    assert width(1, [1, 2, 3, 4]) > width(100, [1, 2, 3, 4]) > width(300, [4]) == 1
    assert width(170, [1, 1, 2], step_seconds=0.1) > width(170, [1, 1, 2])


@pytest.mark.parametrize("seed", range(3))
def test_a_small_corpus_forgets_the_old_and_never_mixes_texts(seed):
    """Every token is unique, so what follows one is known."""
    corpus, rng = Corpus(256), np.random.default_rng(seed)
    text = np.arange(4 * 1000, dtype=np.int32).reshape(4, -1)
    lengths, newest, scopes = np.ones(4, np.int64), np.zeros(4, np.int64), np.arange(4)
    sizes = [each.nbytes for each in vars(corpus).values() if isinstance(each, np.ndarray)]
    for _ in range(900):
        rows = np.flatnonzero(rng.random(4) < [0.9, 0.5, 0.5, 0.005])
        found = corpus.find(Tokens(rows, lengths[rows] - 1, text), scopes[rows])
        newest[rows] = corpus.append(text[rows, lengths[rows]], 1, newest[rows], found)
        lengths[rows] += 1

    every = Tokens(np.repeat(scopes, 999), np.tile(np.arange(999), 4), text)
    slots = corpus.find(every, every.rows).slots.min(1)
    runs, known = corpus.runs(slots, 5), slots != corpus.nowhere
    wanted = text[every.rows, every.positions, None] + np.arange(1, 6)
    assert (corpus.tokens[runs] == wanted)[runs != corpus.nowhere].all()
    assert 200 < known.sum() <= 256
    assert (corpus.find(every, every.rows + 9).slots == corpus.nowhere).all()
    assert sizes == [each.nbytes for each in vars(corpus).values() if isinstance(each, np.ndarray)]
