"""The scheduler at random, with no model: two-token pages and a vocabulary of two or three.

The stand-in for the device writes to each slot the whole history behind it, so any wrong page,
stale hit or lost copy is caught at the read. Its recurrent states fold as early as they may,
and its transfers to and from the host run as early or as late as they may.
"""

import random
import zlib
from collections import deque
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from rollout import SamplingParams
from rollout.engine.cache.spec import CacheGroups
from rollout.engine.scheduling import drafts, episodes
from rollout.engine.scheduling.scheduler import Limits, Scheduler
from rollout.engine.sequence import Ending, Rank, Sequence
from rollout.kernels.batch import LAST_DRAWN, LISTED_STOP_IDS
from rollout.kernels.layout import unroll

STOP, PARAMS = 2, SamplingParams()


def next_token(history, salt, version):
    number = zlib.crc32(repr((tuple(history), salt, version)).encode())
    return STOP if number % 11 == 0 else number // 11 % 2


def logprob(history, version):
    return -float(zlib.crc32(repr((tuple(history), version)).encode()) % 1000)


class Device:
    def __init__(self, limits):
        self.limits, self.slots, self.rows = limits, {}, {}
        self.stopped, self.resumed = set(), 0
        self.states = {}  # By slot: the version, the history, and how much of that is folded.
        self.host, self.batches = {}, deque()

    def transfer(self, batch, is_late):
        if batch.transfers:
            self.batches.append(batch.transfers)
        while len(self.batches) > (batch.unawaited if is_late else 0):
            for is_load, kind, number, blocks in self.batches.popleft():
                assert len(blocks) == (self.limits.blocks_per_state if kind == "state" else 1)
                assert 0 <= min(blocks) <= max(blocks) < self.limits.host_blocks
                places = [(number, place) for place in range(self.limits.page_size)]
                pool, places = (self.states, [number]) if kind == "state" else (self.slots, places)
                if is_load:
                    assert all(self.host[block] is self.host[blocks[0]] for block in blocks)
                    pool.update(zip(places, self.host[blocks[0]], strict=True))
                else:
                    self.host |= dict.fromkeys(blocks, tuple(map(pool.get, places)))
        for source, target in batch.state_copies:
            self.states[target] = self.states[source]

    def run(self, plan, version):
        """Of a plan that resumes, it takes nothing but the number of steps."""
        if plan.resumes:
            assert (plan.rows == self.next.rows).all()
            assert plan.width > 1 or (plan.starts == self.next.starts).all()
            self.resumed += 1
        else:
            self.next = plan
        if plan.width > 1:
            return self.speculate(plan, version), []
        steps = []
        for _ in range(plan.steps):
            assert self.next.horizon > 0
            steps.append(self.step(now := self.next, version))
            unseen = np.full(len(now.rows), LAST_DRAWN)
            self.next = replace(now, starts=now.ends, token_ids=unseen, horizon=now.horizon - 1)
            self.next = replace(self.next, state_copies=())
        return np.stack([drawn for drawn, _ in steps], 1).reshape(-1, 2), steps[0][1]

    def speculate(self, plan, version):
        """As under a draft head. Returns each row's draws, and their numbers by step."""
        count, rng = len(plan.rows), random.Random(int(plan.starts.sum()))
        draws, runs = (
            np.zeros((count, plan.steps * plan.width, 2)),
            np.zeros((count, plan.steps), int),
        )
        for step in range(plan.steps):
            now = self.next
            entries = np.clip(now.reach - now.starts, 0, now.width)
            entries[[row in self.stopped for row in now.rows]] = 0
            entry, depths = unroll(entries)
            tokens = [rng.randrange(2) if n else LAST_DRAWN for n in depths]
            flat = replace(
                now, rows=now.rows[entry], starts=now.starts[entry] + depths, depths=depths,
                counts=np.ones_like(entry), block_tables=now.block_tables[:, entry],
                states=None if now.states is None else now.states[:, entry],
                token_ids=np.array(tokens), drawing=np.arange(len(entry)),
            )  # fmt: skip
            drawn, _ = self.step(flat, version)
            for at in range(count):
                run = runs[at, step] = (
                    entries[at] and len(self.rows[now.rows[at]][1]) - now.ends[at]
                )
                draws[at, runs[at, :step].sum() :][:run] = drawn[entry == at][:run]
            self.next = replace(now, starts=now.starts + runs[:, step], state_copies=())
        return draws.reshape(-1, 2), runs

    def step(self, plan, version):
        size, windows = self.limits.page_size, self.limits.groups.windows
        assert plan.width > 1 or 0 < plan.counts.sum() <= self.limits.step_tokens
        assert (plan.counts > 0).all()
        assert len(set(plan.rows)) == np.count_nonzero(plan.depths == 0)
        for source, target in plan.copies:
            for place in range(size):
                self.slots[target, place] = self.slots.get((source, place))
        for row, sequence, tokens in plan.admitted:
            self.rows[row] = sequence, tokens.tolist()
            self.stopped.discard(row)

        def slot(group, entry, position):
            page = plan.block_tables[group, entry, position // size]
            assert 1 <= page <= self.limits.pages
            return page, position % size

        inputs, ends = iter(plan.token_ids.tolist()), plan.starts + plan.counts
        seen = []  # Each entry's history: its row's own, or for a draft a copy that ends with it.
        for entry, row in enumerate(plan.rows):
            drafted = plan.depths[entry] and [*seen[-1], int(plan.token_ids[entry])]
            seen.append(drafted or self.rows[row][1])
        for entry, history in enumerate(seen):
            for position in range(plan.starts[entry], ends[entry]):
                token = next(inputs)
                assert (history[-1] if token == LAST_DRAWN else token) == history[position]
                for group in range(len(windows)):
                    written = group, version, history[: position + 1]
                    is_stopped = plan.rows[entry] in self.stopped
                    self.slots[slot(group, entry, position)] = "rubbish" if is_stopped else written
        for (entry, history), (group, window) in product(enumerate(seen), enumerate(windows)):
            if plan.rows[entry] in self.stopped:
                continue
            first = max(plan.starts[entry] - window + 1, 0) // size * size if window else 0
            for position in range(first, ends[entry]):
                held = self.slots[slot(group, entry, position)]
                assert held == (group, version, history[: position + 1])
        if plan.states is not None:
            self.recur(plan, seen, version)

        drawn = []
        for entry in plan.drawing:
            (sequence, own), history = self.rows[plan.rows[entry]], seen[entry]
            assert ends[entry] == len(history)
            history = [*history, next_token(history, sequence.seed, version)]
            if own == history[:-1]:
                own.append(history[-1])
                if own[-1] in sequence.stop_ids and len(sequence.stop_ids) <= LISTED_STOP_IDS:
                    self.stopped.add(plan.rows[entry])
            drawn.append((history[-1], logprob(history, version)))
        scored = []
        for run in plan.scoring:
            history, end = self.rows[plan.rows[run.entry]][1], ends[run.entry] + 1
            assert run.targets.tolist() == history[end - len(run.targets) : end]
            lengths = range(end - len(run.targets) + 1, end + 1)
            scored.append([logprob(history[:length], version) for length in lengths])
        return np.array(drawn).reshape(-1, 2), scored

    def recur(self, plan, seen, version):
        for source, target in plan.state_copies:
            self.states[target] = self.states[source]
        assert len(set(plan.states[0])) == len(set(plan.rows))
        for entry, (slot, lag) in enumerate(plan.states.T):
            assert 1 <= slot <= self.limits.state_slots
            start, end, history = plan.starts[entry], plan.ends[entry], seen[entry]
            if plan.rows[entry] in self.stopped:
                continue
            held_version, held, base = self.states[slot] if start else (version, [], 0)
            assert (held_version, held[:start]) == (version, history[:start])
            assert base <= start
            if plan.depths[entry] == 0:
                base = max(base, end - 1 if end - start > 1 else start - lag)
            self.states[slot] = version, history[:end], base


def commit(scheduler, plan, results, version):
    drawn, scored = results
    if plan.width > 1:
        drawn, plan = drawn[0], scheduler.turns.settle(plan, drawn[1])
    _, ended = scheduler.commit_draws(plan, drawn[:, 0].astype(np.int32), drawn[:, 1], version)
    for run, logprobs in zip(plan.scoring, scored, strict=True):
        ended += scheduler.commit_scores(plan, run, logprobs, {}, version)
    return ended


def random_sequence(rng, length, earlier):
    prompt = np.array(rng.choices([0, 1], [4, 1], k=rng.randint(1, length - 1)), np.int32)
    room = rng.randint(1, length - len(prompt))
    if rng.random() < 0.25:
        return Sequence(
            prompt, PARAMS, completion=np.array(rng.choices([0, 1], [4, 1], k=room), np.int32)
        )
    if earlier and rng.random() < 0.4:  # A next turn.
        prompt = np.concatenate((rng.choice(earlier).token_ids(), prompt[:2]))[: length - 1]
        room = rng.randint(1, length - len(prompt))
    stop_ids = frozenset(STOP + 1000 * n for n in range(rng.choice([0, 1, 1, LISTED_STOP_IDS + 1])))
    return Sequence(prompt, PARAMS, seed=rng.randrange(3), max_tokens=room, stop_ids=stop_ids)


def check_output(sequence):
    history, output = sequence.prompt.tolist(), sequence.output
    for token, reported, version in zip(
        *(output[name].tolist() for name in ("token_ids", "logprobs", "versions")), strict=True
    ):
        if sequence.completion is None:
            assert token == next_token(history, sequence.seed, version)
        history.append(token)
        assert reported == logprob(history, version)
    assert not set(sequence.stop_ids) & set(output["token_ids"][:-1].tolist())
    if sequence.ending.reason == "abort":
        return
    if sequence.completion is not None:
        assert output["token_ids"].tolist() == sequence.completion.tolist()
        assert len(set(output["versions"])) == 1
    elif history[-1] in sequence.stop_ids:
        assert sequence.ending == Ending("stop", STOP)
    else:
        assert (sequence.ending.reason, len(output["token_ids"])) == ("length", sequence.max_tokens)


@pytest.mark.parametrize("first_seed", [0, pytest.param(100, marks=pytest.mark.slow)])
def test_random_histories(first_seed, monkeypatch):
    monkeypatch.setattr(episodes, "_REWRITTEN", 1)
    monkeypatch.setattr(drafts, "HEAD_HORIZON", 7)
    totals = [run_random_history(random.Random(first_seed + each)) for each in range(100)]
    assert sum(each["preemptions"] for each in totals) > 100
    assert sum(each["cached_tokens"] for each in totals) > 1000
    assert sum(each["accepted_tokens"] for each in totals) > 30
    assert sum(each["cached_tokens"] for each in totals if each["has_states"]) > 500
    assert sum(each["resumed"] for each in totals) > 30
    for has_states in (False, True):
        assert sum(e["restored_tokens"] for e in totals if e["has_states"] == has_states) > 50
    assert sum(each["held"] for each in totals) > 30


def with_random_drafts(scheduler, plan, rng):
    spare = min(4, (scheduler.limits.step_tokens - len(plan.rows)) // len(plan.rows))
    plan, counts = scheduler.reserve(plan, np.array([rng.randint(0, spare) for _ in plan.rows]))
    tokens = [rng.choices([0, 1, STOP], [3, 3, 1], k=4) for _ in counts]
    return scheduler.add_drafts(plan, counts, np.array(tokens, np.int32))


def run_random_history(rng):
    size, length, rows = rng.choice([1, 2, 2, 4, 8]), rng.randint(3, 16), rng.randint(1, 6)
    groups = CacheGroups(
        rng.choice([(None,), (None,), (None,), (None,), (3,), (None, 1), (None, 4, 4), (6, 2)])
    )
    slots = 0 if any(groups.windows) else rng.choice([0, 0, rows, rows + 1, rows + 9])
    length *= rng.choice([1, 3]) if any(groups.windows) or slots else 1
    pages = sum(groups.least_pages(length, size)) + rng.choice([0, 1, 4, 30])
    step_tokens, caches = rows + rng.randint(0, 12), rng.random() < 0.85
    limits = Limits(
        rows, step_tokens, length, pages, size, caches, groups=groups, state_slots=slots
    )
    if caches and rng.random() < 0.5:
        limits = replace(limits, host_blocks=rng.choice([3, 10, 200]), blocks_per_state=2)
    widths = [1] if any(groups.windows) else rng.choice([[1], [1, 2, 4]])
    lateness = rng.choice([0, 0.8, 1])
    scheduler, device, flights = Scheduler(limits), Device(limits), deque()
    depth, version, added, ended = rng.randint(1, 3), 0, [], []
    drafting, held = rng.choice([0, 0, 0.5]) * (widths == [1]), 0

    def collect(leave):
        while len(flights) > leave:
            ended.extend(commit(scheduler, *flights.popleft(), version))

    for step in range(5000):
        if step < 60:
            for _ in range(rng.choice([0, 0, 0, 1, 3])):
                added.append(random_sequence(rng, length, ended[-3:]))
                added[-1].rank = Rank(rng.choice([0, 0, 0, -1, 1]))
                scheduler.add(added[-1])
            if rng.random() < 0.05 and (live := scheduler.running + scheduler.waiting):
                ended.append(rng.choice(live))
                scheduler.end(ended[-1], Ending("abort"))
            if rng.random() < 0.05 and scheduler.running:
                scheduler.preempt(rng.choice(scheduler.running))
            if rng.random() < 0.03:
                collect(0)
                scheduler.invalidate_kv()
                version += 1
        elif scheduler.is_empty:
            break
        if rng.random() < drafting or scheduler.turns.needs_results:
            collect(0)
        scheduler.host.note_running(len(device.batches))
        if plan := scheduler.plan():
            if drafting and plan.only_decodes and not flights:
                plan = with_random_drafts(scheduler, plan, rng)
            if not plan.has_drafts and (plan.resumes or rng.random() < 0.8):
                plan = scheduler.turns.lengthen(plan, rng.choice([1, 2, 3, 9]), rng.choice(widths))
        if limits.host_blocks and (batch := scheduler.take_transfers()):
            device.transfer(batch, is_late=rng.random() < lateness)
        if plan:
            flights.append((plan, device.run(plan, version)))
        held += bool(scheduler._episodes._queued)
        collect(depth - 1 if plan and not plan.has_drafts else 0)

    assert sorted(map(id, ended)) == sorted(map(id, added))
    assert scheduler.stats()["kv_tokens_used"] == 0
    assert scheduler.plan() is None
    assert not slots or scheduler._cache.states.available == slots
    assert all(type(count) is int for count in scheduler.stats().values())
    for sequence in added:
        check_output(sequence)
    return scheduler.counters | {"resumed": device.resumed, "has_states": slots > 0, "held": held}


@pytest.mark.parametrize("state_slots", [0, 10])
@pytest.mark.parametrize("prompt_length", [3, 8, 9, 11])
def test_siblings_compute_their_prompt_once(prompt_length, state_slots):
    limits = Limits(8, step_tokens=64, length=20, pages=40, page_size=4, state_slots=state_slots)
    scheduler, device, computed = Scheduler(limits), Device(limits), 0
    for salt in range(8):
        scheduler.add(
            Sequence(np.arange(prompt_length, dtype=np.int32), PARAMS, seed=salt, max_tokens=1)
        )
    while plan := scheduler.plan():
        computed += plan.counts.sum()
        commit(scheduler, plan, device.run(plan, 0), 0)
    assert computed == prompt_length + 7


@pytest.mark.parametrize(("windows", "most"), [((None,) * 6, 2), ((None,) + (1024,) * 5, 10)])
def test_how_many_32k_contexts_run_at_once_in_the_same_pages(windows, most):
    """Gemma 3's shape, in a pool for two contexts that keep every token in every layer."""
    limits = Limits(16, 8192, 32768, 2 * 6 * 512, 64, groups=CacheGroups(windows))
    scheduler, decoding = Scheduler(limits), 0
    for first in range(12):
        prompt = np.arange(first, first + 32600, dtype=np.int32)
        scheduler.add(Sequence(prompt, PARAMS, max_tokens=168))
    while plan := scheduler.plan():
        decoding = max(decoding, len(plan.drawing))
        scheduler.commit_draws(plan, plan.drawing.astype(np.int32), np.zeros(len(plan.drawing)), 0)
    assert (decoding, scheduler.counters["preemptions"]) == (most, 0)
