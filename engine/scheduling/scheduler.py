"""Continuous batching: plans go out, results come back, and several plans may be out at once."""

import itertools
import time
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout.engine.cache.host import Batch, HostTier
from rollout.engine.cache.manager import CacheManager
from rollout.engine.cache.prefix import Match
from rollout.engine.cache.spec import CacheGroups
from rollout.engine.scheduling import drafts
from rollout.engine.scheduling.endings import AT_LENGTH, find_endings
from rollout.engine.scheduling.episodes import Episodes
from rollout.engine.scheduling.plan import Arrival, Copies, Plan, ScoredRun
from rollout.engine.scheduling.queue import Queue
from rollout.engine.scheduling.rows import Rows
from rollout.engine.scheduling.turns import Turns
from rollout.engine.sequence import NO_TOKEN_LEFT, Ending, Output, Rank, Sequence
from rollout.kernels.batch import LAST_DRAWN

_GROWTH_SHARE = 0.05  # Of the pool.
_COUNTERS = (
    "steps", "prompt_tokens", "cached_tokens", "generated_tokens", "scored_tokens", "preemptions",
    "drafted_tokens", "accepted_tokens", "recomputed_tokens", "restored_tokens", "pool_waits",
)  # fmt: skip


@dataclass(frozen=True)
class Limits:
    """`rows` must not exceed `step_tokens`, and `pages` must hold one sequence of `length`."""

    rows: int
    step_tokens: int
    length: int
    pages: int
    page_size: int
    prefix_cache: bool = True
    speculates: bool = False
    groups: CacheGroups = field(default_factory=CacheGroups)
    repeats_steps: bool = True  # Whether attention can run several steps from one plan.
    state_slots: int = 0  # With recurrent layers, at least `rows`. Those have no sliding window.
    host_blocks: int = 0  # The host tier's size, in pages.
    blocks_per_state: int = 0
    has_draft_head: bool = False

    @property
    def table_rows(self) -> int:
        """The size of an array by row, which has the spare row too."""
        return self.rows + 1

    @property
    def entries(self) -> int:
        """The most entries in a step: a row has one, and one more for each drafted token."""
        return max(self.rows, min(64, self.step_tokens)) if self.speculates else self.rows

    @property
    def turn_draws(self) -> int:
        """The most tokens that one turn draws."""
        return max(self.entries, min(4 * self.entries, 1024), 64)


@dataclass
class _Forming:
    """A plan in the making."""

    budget: int
    rows: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    admitted: list[Arrival] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    # For each sequence that waits for the host tier: the tiles that it will need besides.
    fetching: list[int] = field(default_factory=list)


class Scheduler:
    """Sequences run by priority, and then in order of their episodes' arrival. When pages run out,
    the last in that order is preempted.

    The device runs plans in order, so a row or page may be reused while an earlier plan that
    names it is still out. A result for a sequence that has since left its row is dropped: if the
    sequence runs again, it draws that same token again.
    """

    def __init__(self, limits: Limits, counters: dict[str, int] | None = None) -> None:
        self.limits, self.counters = limits, counters or dict.fromkeys(_COUNTERS, 0)
        self.host = HostTier(limits.host_blocks, limits.blocks_per_state)
        self._cache = CacheManager(
            limits.groups,
            limits.table_rows,
            limits.length,
            limits.pages,
            limits.page_size,
            limits.state_slots,
            self.host,
        )
        self._rows = Rows(limits.table_rows, limits.length)
        self._waiting, self._arrivals = Queue(), itertools.count(1)
        self._episodes = Episodes(self._cache, limits.page_size, limits.rows)
        self.turns = Turns(
            self._rows, self._cache, self.counters, limits.page_size, limits.turn_draws
        )

    @property
    def running(self) -> list[Sequence]:
        return list(self._rows.sequences.values())

    @property
    def waiting(self) -> list[Sequence]:
        return list(self._waiting)

    @property
    def is_empty(self) -> bool:
        return not self._waiting and not self._rows.sequences

    @property
    def token_ids(self) -> NDArray[np.int32]:
        """[rows, positions]: each row's tokens that the host has seen, and then any drafts."""
        return self._rows.token_ids

    def stats(self) -> dict[str, int]:
        """Tokens count as if every layer kept them, so one that has left a window counts less."""
        pool, size, groups = self._cache.pool, self.limits.page_size, len(self.limits.groups)
        return self.counters | {
            "running": len(self._rows.sequences),
            "kv_tokens": pool.size * size // groups,
            "kv_tokens_used": (pool.size - pool.available) * size // groups,
        }

    def known_lengths(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._rows.known[rows]

    def add(self, sequence: Sequence) -> None:
        arrival = next(self._arrivals)
        episode = self._episodes.episode_of(sequence, self.counters["steps"]) or arrival
        sequence.rank = Rank(sequence.rank.priority, episode, arrival)
        self._waiting.add(sequence)
        self.turns.interrupt()

    def end(self, sequence: Sequence, ending: Ending) -> None:
        """Removes a sequence, keeping its output so far."""
        sequence.ending = ending
        if sequence.row is None:
            self._waiting.discard(sequence)
            self._episodes.leave_queue(sequence)
            self.turns.interrupt()  # A shorter one behind it may fit.
        else:
            self._retire(sequence.row)
        if self.is_empty:
            self._episodes.release_all()
            self._cache.release_fetched()

    def flush(self, sequence: Sequence) -> bool:
        """Brings its `output` up to date. Returns whether that has grown."""
        return sequence.row is not None and self._rows.flush(sequence.row) > 0

    def preempt(self, sequence: Sequence) -> None:
        """Takes a running sequence's row and pages, and puts it back in the queue."""
        assert sequence.row is not None
        self._retire(sequence.row)
        if sequence.completion is not None:
            sequence.output = Output()
        self._waiting.add(sequence)
        self.turns.interrupt()

    def invalidate_kv(self, *, keep_drawing: bool = False) -> None:
        """Empties the prefix cache and has running sequences computed again.

        With `keep_drawing`, samples go on from their KV, but share none of it from now on.
        """
        self._episodes.forget_kv()
        self._cache.forget()
        for sequence in self._waiting:
            sequence.had_cached = 0
        for sequence in reversed(self.running):
            if not (keep_drawing and sequence.completion is None):
                self.preempt(sequence)

    def plan(self) -> Plan | None:
        """One step, which `turns.lengthen` or `add_drafts` may add to."""
        if (resumed := self.turns.resume()) is not None:
            return resumed
        self._cache.begin_step()
        self._episodes.expire(self.counters["steps"])
        preemptions = self.counters["preemptions"]
        self._grow()
        rows = self._rows
        active = rows.unfinished()
        decoding = rows.decoding[active]
        forming: _Forming = _Forming(self.limits.step_tokens - int(decoding.sum()))
        for row in active[~decoding].tolist():
            if forming.budget:
                self._prefill(row, forming)
        if may_admit := self.counters["preemptions"] == preemptions:
            self._admit(forming)
        is_steady = may_admit and not (forming.rows or forming.fetching)
        self.turns.is_steady = is_steady and self.limits.repeats_steps
        return self._finish_plan(active[decoding], forming)

    def reserve(self, plan: Plan, wanted: NDArray[np.int64]) -> tuple[Plan, NDArray[np.int64]]:
        """Finds pages for drafts after a decode step's tokens, and preempts nobody for them.

        Returns the plan with those pages, and how many of the tokens wanted each row has room for.
        """
        cache, at = self._cache, plan.rows
        ends = np.minimum(plan.ends + wanted, self._rows.limit[at] - 1)
        for entry in np.flatnonzero(ends > cache.capacity(at)).tolist():
            ends[entry] = min(ends[entry], cache.grow(at[entry], ends[entry]))
        return replace(plan, block_tables=cache.block_tables(at)), ends - plan.ends

    def add_drafts(self, plan: Plan, counts: NDArray[np.int64], tokens: NDArray[np.int32]) -> Plan:
        """Takes what `reserve` returned. The result must be the only plan out until its commit."""
        entry, nth = np.nonzero(np.arange(tokens.shape[1]) < counts[:, None])
        self.token_ids[plan.rows[entry], plan.ends[entry] + nth] = tokens[entry, nth]
        self.counters["drafted_tokens"] += len(entry)
        self.turns.interrupt()
        return drafts.with_drafts(plan, counts, self.token_ids)

    def take_transfers(self) -> Batch | None:
        """With a host tier, call it once a plan is final or there is none, and launch it first."""
        states = self._cache.states
        return self.host.take_batch(states.take_copies() if states else ())

    def commit_draws(
        self,
        plan: Plan,
        tokens: NDArray[np.int32],
        logprobs: NDArray[np.float32],
        version: int,
    ) -> tuple[NDArray[np.int64], list[Sequence]]:
        """Takes a token for each of `plan.draws()`. Returns the draws that are kept, and the
        sequences that have ended. What a row drew after its end is dropped."""
        rows, is_broken, (entries, positions) = self._rows, np.isnan(logprobs), plan.draws()
        owners, has_drafts = plan.rows[entries], plan.has_drafts
        holds = rows.epoch[owners] == plan.epochs[entries]
        if plan.taken is not None:
            is_taken = positions < (plan.ends + plan.taken)[entries]
            holds, is_broken = holds & is_taken, is_broken & is_taken
        if has_drafts:
            holds &= drafts.confirmed(plan, tokens, is_broken)
        broken = []
        if is_broken.any():
            holds &= is_broken.reshape(-1, plan.steps).cumsum(1).ravel() == is_broken
            broken = owners[holds & is_broken].tolist()
            holds &= ~is_broken
        (kept,) = holds.nonzero()
        at, position, tokens = owners[kept], positions[kept], tokens[kept]
        rows.token_ids[at, position] = tokens
        rows.logprobs[at, position] = logprobs[kept]
        rows.versions[at, position] = version
        rows.known[at] = position + 1  # Of a row's several, the last is the one that stays.
        for row in at[position == rows.prompt_length[at]].tolist():
            rows.sequences[row].clock.first_token = time.monotonic()

        endings = find_endings(rows, at, tokens, position + 1)
        for row in broken:
            endings.setdefault(row, NO_TOKEN_LEFT)
        if endings:
            kept = kept[position < rows.known[at]]
        if has_drafts:
            rows.length[at], rows.computed[at] = rows.known[at], rows.known[at] - 1
            self.counters["accepted_tokens"] += int(np.count_nonzero(plan.depths[kept]))
        self.counters["generated_tokens"] += len(kept)

        ended = [rows.sequences[row] for row in endings]
        for sequence, ending in zip(ended, endings.values(), strict=True):
            self.end(sequence, ending)
        return kept, ended

    def commit_scores(
        self,
        plan: Plan,
        run: ScoredRun,
        logprobs: NDArray[np.float32],
        extras: dict[str, NDArray[Any]],
        version: int,
    ) -> list[Sequence]:
        """Takes the results for one run's targets. Returns its sequence if that has ended."""
        rows, row = self._rows, plan.rows[run.entry]
        if rows.epoch[row] != plan.epochs[run.entry]:
            return []
        run.sequence.output.append(**extras)
        scored = slice(rows.known[row], rows.known[row] + len(logprobs))
        rows.logprobs[row, scored], rows.versions[row, scored] = logprobs, version
        rows.known[row] = scored.stop
        self.counters["scored_tokens"] += len(logprobs)
        if scored.stop == rows.limit[row]:
            self.end(run.sequence, AT_LENGTH)
        return [run.sequence] if run.sequence.ending else []

    def sequences_of(self, plan: Plan, entries: NDArray[np.int64]) -> list[Sequence | None]:
        """Each entry's sequence, if it has kept its row since the plan was made."""
        rows = plan.rows[entries]
        kept = np.where(self._rows.epoch[rows] == plan.epochs[entries], rows, -1)
        return [self._rows.sequences.get(row) for row in kept.tolist()]

    def _grow(self) -> None:
        """Frees the pages that windows have left, and finds one for each row's next token."""
        rows, cache = self._rows, self._cache
        active = rows.unfinished()
        computed = rows.computed[active]
        # A row may have stopped at a token in flight, and its next turn needs the window there.
        is_tight = cache.pool.available < len(active) * len(self.limits.groups)
        cache.slide_windows(
            active, computed if is_tight else np.minimum(computed, rows.known[active])
        )
        for row in active[computed == cache.capacity(active)].tolist():
            while rows.epoch[row] and cache.grow(row, rows.computed[row] + 1) == rows.computed[row]:
                last = max(self.running, key=lambda sequence: sequence.rank)
                if not self._episodes.give_way(last.rank if len(rows.sequences) > 1 else None):
                    last.had_cached = int(min(rows.computed[last.row], rows.known[last.row] - 1))
                    last.clock.preemptions += 1
                    self.preempt(last)
                    self.counters["preemptions"] += 1

    def _admit(self, forming: _Forming) -> None:
        rows, cache, prefixes = self._rows, self._cache, self._cache.prefixes
        deferred: list[Sequence] = []  # These start later, and keep a row free meanwhile.
        while self._waiting and forming.budget and rows.free_count > len(deferred):
            sequence = self._waiting.pop()
            tokens, prompt_length = sequence.token_ids(), len(sequence.prompt)
            keys = prefixes.keys(tokens, sequence.cache_salt) if self.limits.prefix_cache else []
            most = (len(tokens) if sequence.completion is None else prompt_length) - 1
            if (match := cache.match(keys, tokens, sequence.cache_salt, most)) is None:
                deferred.append(sequence)
                continue
            if not self._make_room(sequence, match, len(tokens), forming):
                self.counters["pool_waits"] += 1
                deferred.append(sequence)
                break
            if not cache.has_arrived(match, may_wait=not rows.sequences):
                loaded, size = cache.fetch(match, keys), self.limits.page_size
                self.counters["restored_tokens"] += loaded * size // len(self.limits.groups)
                forming.fetching.append(-(-len(tokens) // size) - match.tiles)
                deferred.append(sequence)
                continue
            row = rows.place(sequence, tokens)
            cached, copies = cache.admit(row, match, keys, len(tokens), prompt_length, most)
            self._episodes.leave_queue(sequence)
            if sequence.cached_tokens is None:
                sequence.cached_tokens = cached
                self.counters["prompt_tokens"] += prompt_length
                self.counters["cached_tokens"] += cached
            self.counters["recomputed_tokens"] += max(sequence.had_cached - cached, 0)
            rows.computed[row], sequence.had_cached = cached, 0
            forming.copies += copies
            forming.admitted.append((row, sequence, tokens))
            self._prefill(row, forming)
        for sequence in deferred:
            self._waiting.add(sequence)

    def _make_room(self, sequence: Sequence, match: Match, length: int, forming: _Forming) -> bool:
        """It must leave some pages spare, so that it is not preempted at once. An episode that is
        not resident leaves more, as those that are will grow."""
        episodes, running = self._episodes, len(self._rows.sequences) + len(forming.fetching)
        spare = running // 4
        if running and sequence.clock.preemptions:  # Or it would take back the pages that it left.
            spare = max(spare, 1)
        spare += sum(forming.fetching)
        if running and episodes.are_running and not episodes.holds_pages_for(sequence):
            spare += int(_GROWTH_SHARE * self.limits.pages / len(self.limits.groups))
        while not self._cache.has_room(match, length, spare):
            if not episodes.give_way(sequence.rank if running else None):
                return False
        return True

    def _prefill(self, row: int, forming: _Forming) -> None:
        """Chunked prefill: plans as many known tokens as fit, and publishes the pages they fill."""
        rows, cache = self._rows, self._cache
        start = int(rows.computed[row])
        wanted = cache.chunk_end(row, start, min(int(rows.goal()[row]), start + forming.budget))
        end = min(wanted, cache.grow(row, wanted))
        # If the pages have run out, no later sequence may start before this one.
        forming.budget = forming.budget - (end - start) if end == wanted else 0
        forming.rows.append(row)
        forming.counts.append(end - start)
        tokens, salt = rows.token_ids[row, :end], rows.sequences[row].cache_salt
        cache.publish(row, tokens, salt, start, is_last=end == rows.length[row])

    def _finish_plan(self, decoding: NDArray[np.int64], forming: _Forming) -> Plan | None:
        rows = self._rows
        at = np.concatenate((decoding, np.array(forming.rows, np.int64)))
        if len(at) == 0:
            return None
        counts = np.concatenate((np.ones_like(decoding), np.array(forming.counts, np.int64)))
        order = np.argsort(counts > 1, kind="stable")
        at, counts = at[order], counts[order]
        starts = rows.computed[at]
        ends = starts + counts

        owner = np.repeat(at, counts)
        positions = np.arange(len(owner)) + np.repeat(ends - np.cumsum(counts), counts)
        unseen = rows.draws[owner] & (positions >= rows.known[owner])
        drawing = np.flatnonzero(rows.draws[at] & (ends == rows.length[at]))
        scoring = []
        for entry in np.flatnonzero(~rows.draws[at]).tolist():
            sequence = rows.sequences[at[entry]]
            first = max(int(starts[entry]) + 1, len(sequence.prompt))
            if len(targets := rows.token_ids[at[entry], first : ends[entry] + 1]):
                scoring.append(ScoredRun(entry, sequence, targets.copy()))

        expert_counts = rows.experts_due[at[drawing]]
        rows.experts_due[at[drawing]] = expert_counts > 0
        rows.computed[at] = ends
        rows.length[at[drawing]] += 1
        rows.decoding[at[drawing]] = True
        self.counters["steps"] += 1
        states, state_copies = None, Copies()
        if slots := self._cache.states:
            states = np.stack((slots.of_row[at], rows.lags(at)))
            state_copies = slots.take_copies()
        return Plan(
            rows=at,
            epochs=rows.epoch[at],
            starts=starts,
            counts=counts,
            depths=np.zeros_like(counts),
            lora_slots=rows.lora_slot[at],
            block_tables=self._cache.block_tables(at),
            token_ids=np.where(unseen, LAST_DRAWN, rows.token_ids[owner, positions]),
            drawing=drawing,
            expert_counts=expert_counts,
            scoring=tuple(scoring),
            admitted=tuple(forming.admitted),
            copies=tuple(forming.copies),
            states=states,
            state_copies=state_copies,
        )

    def _retire(self, row: int) -> None:
        rows = self._rows
        if self._waiting or self.turns.includes(row):
            self.turns.interrupt()
        # If the last token is a stop id, the device has written its slot for another token.
        written = rows.token_ids[row, : min(rows.computed[row], rows.known[row] - 1)]
        has_state = bool(rows.draws[row]) and rows.can_go_on_from(row, len(written))
        sequence = rows.sequences[row]
        remains = self._cache.vacate(row, written, sequence.cache_salt, has_state=has_state)
        if sequence.ending is not None and sequence.completion is None:
            self._episodes.end(sequence, remains, self.counters["steps"])
        else:
            self._cache.release(remains.pages)
        rows.vacate(row)
