"""Episodes that outgrow the pool, on the scheduler alone."""

import numpy as np
import pytest

from rollout import SamplingParams
from rollout.engine.scheduling.episodes import Episodes
from rollout.engine.scheduling.scheduler import Limits, Scheduler
from rollout.engine.sequence import Sequence

PARAMS, TURNS, DRAWN, REPLY = SamplingParams(), 8, 30, 60


def play(pages, episodes, delay=1, rewrites=False, state_slots=0):
    """Returns the prompt tokens computed, and the scheduler. A tool takes `delay` steps."""
    limits = Limits(64, 512, 1024, pages, 16, state_slots=state_slots)
    rng, scheduler = np.random.default_rng(0), Scheduler(limits)
    due = [(0, 0, rng.integers(999, size=100)) for _ in range(episodes)]
    turn_of, computed, now = {}, 0, 0
    while due or not scheduler.is_empty:
        for _, turn, context in [each for each in due if each[0] <= now]:
            sequence = Sequence(context.astype(np.int32), PARAMS, max_tokens=DRAWN + len(due) % 9)
            turn_of[sequence] = turn
            scheduler.add(sequence)
        due, now = [each for each in due if each[0] > now], now + 1
        if (plan := scheduler.plan()) is None:
            continue
        computed += plan.counts[plan.counts > 1].sum()
        tokens = rng.integers(999, size=len(plan.drawing)).astype(np.int32)
        for sequence in scheduler.commit_draws(plan, tokens, np.zeros(len(tokens)), 0)[1]:
            if (turn := turn_of.pop(sequence) + 1) < TURNS:
                kept = sequence.prompt[:-2] if rewrites else sequence.token_ids()
                due.append((now + delay, turn, np.append(kept, rng.integers(999, size=REPLY))))
    return computed, scheduler


@pytest.mark.parametrize("rewrites", [False, True])
@pytest.mark.parametrize("delay", [0, 1, 10])
def test_a_pool_for_a_third_of_the_episodes_does_not_thrash(delay, rewrites, monkeypatch):
    needed, roomy = play(2000, 24, delay, rewrites)
    computed, tight = play(320, 24, delay, rewrites)
    assert roomy.counters["recomputed_tokens"] == 0
    monkeypatch.setattr(Episodes, "episode_of", lambda *_: None)
    assert needed < computed < 2 * needed < 0.8 * play(320, 24, delay, rewrites)[0]
    assert tight.counters["recomputed_tokens"] == pytest.approx(computed - needed, rel=0.25)
    assert tight.stats()["kv_tokens_used"] == 0


@pytest.mark.parametrize("delay", [1, 10, 60])
def test_an_episode_with_recurrent_state_needs_about_one_slot(delay):
    needed, _ = play(4000, 48, delay, state_slots=1000)
    computed, scheduler = play(4000, 48, delay, state_slots=80)
    assert (computed, scheduler.counters["recomputed_tokens"]) == (needed, 0)


def test_requests_of_one_turn_hold_no_pages_after_their_end():
    scheduler = Scheduler(Limits(4, 512, 1024, 100, 16))
    for length in (1, 1, 1, 50):
        scheduler.add(Sequence(np.full(160, length, np.int32), PARAMS, max_tokens=length))
    for _ in range(3):
        plan = scheduler.plan()
        scheduler.commit_draws(plan, plan.drawing.astype(np.int32), np.zeros(len(plan.drawing)), 0)
    assert (scheduler.stats()["running"], scheduler.stats()["kv_tokens_used"]) == (1, 176)
