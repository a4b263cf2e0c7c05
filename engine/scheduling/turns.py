"""Turns of several steps, for a batch that only decodes.

Its rows get pages for a whole horizon. Until that ends, or a sequence comes or goes, each plan
resumes the one before, which the device still holds.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rollout.engine.cache.manager import CacheManager
from rollout.engine.cache.states import STEPS_WITH_A_LAG
from rollout.engine.scheduling.drafts import HEAD_HORIZON, Lookahead
from rollout.engine.scheduling.plan import Plan
from rollout.engine.scheduling.rows import Rows


class Turns:
    def __init__(
        self,
        rows: Rows,
        cache: CacheManager,
        counters: dict[str, int],
        page_size: int,
        most_draws: int,  # In one turn.
    ) -> None:
        self._rows, self._cache, self._counters = rows, cache, counters
        self._page_size, self._most_draws = page_size, most_draws
        self.is_steady = False  # Whether the last plan's rows all decode, and nothing else is due.
        self._resumable: Plan | None = None  # The batch on the device, while it may go on as it is.
        self._steps_left = 0  # Of its horizon.
        self._lookahead: Lookahead | None = None

    @property
    def needs_results(self) -> bool:
        """Whether only the turns in flight can tell where the next plan starts."""
        is_ahead = self._lookahead is not None and self._lookahead.in_flight > 0
        return is_ahead and not (self._resumable is not None and self._steps_left)

    def resume(self) -> Plan | None:
        """The batch's next step, if it can go on as it is."""
        if (last := self._resumable) is None or not self._steps_left:
            self.interrupt()
            return None
        plan = replace(last, starts=self._rows.computed[last.rows], resumes=True)
        self._advance(plan, 1)
        return plan

    def interrupt(self) -> None:
        """Has the next plan made afresh."""
        self._resumable = None

    def includes(self, row: int) -> bool:
        return self._resumable is not None and row in self._resumable.rows

    def lengthen(self, plan: Plan, steps: int, width: int = 1) -> Plan:
        """Makes the last plan a turn of up to so many steps, if all its rows decode. With a `width`
        a draft head adds entries to each row, and `settle` must come before the commit."""
        if not plan.resumes:
            if not self.is_steady:
                return plan
            plan = self._with_horizon(plan) if width == 1 else self._with_reach(plan, width)
            self._resumable = replace(plan, state_copies=())
        most = self._most_draws // (len(plan.rows) * plan.width)
        steps = min(steps, 1 + self._steps_left, most)
        if plan.states is not None and plan.states[1].any():
            steps = min(steps, STEPS_WITH_A_LAG)
        self._advance(plan, steps - 1)
        # The experts are read back by position, which the host must know when it launches.
        if plan.width > 1 and (not self._steps_left or plan.expert_counts.any()):
            self.interrupt()
        return replace(plan, steps=steps)

    def settle(self, plan: Plan, runs: NDArray[np.int64]) -> Plan:
        """Takes how many tokens each entry drew in each step of a turn under a draft head."""
        ahead, draws, taken = self._lookahead, plan.steps * plan.width, runs.sum(1)
        assert ahead is not None
        plan = replace(plan, starts=ahead.starts, steps=draws, taken=taken)
        ahead.starts = ahead.starts + taken
        self._look_ahead(plan, -draws)
        runs = runs[self._rows.epoch[plan.rows] == plan.epochs]
        self._counters["drafted_tokens"] += int(np.count_nonzero(runs)) * (plan.width - 1)
        self._counters["accepted_tokens"] += int(np.maximum(runs - 1, 0).sum())
        return plan

    def _with_horizon(self, plan: Plan) -> Plan:
        """It ends before any row reaches its length."""
        wanted = min(self._page_size, (self._rows.limit[plan.rows] - plan.ends).min())
        reach = self._cache.grow_all(plan.rows, plan.starts + wanted) - plan.starts
        self._steps_left = (horizon := int(min(wanted, reach.min()))) - 1
        return replace(plan, horizon=horizon, block_tables=self._cache.block_tables(plan.rows))

    def _with_reach(self, plan: Plan, width: int) -> Plan:
        """Each row has its own, and the device stops it there."""
        lasts = self._rows.limit[plan.rows] - 1
        wanted = np.minimum(plan.starts + HEAD_HORIZON, lasts)
        for _ in range(-(-HEAD_HORIZON // self._page_size)):
            reach = np.minimum(wanted, self._cache.grow_all(plan.rows, wanted))
        self._lookahead = Lookahead(plan, reach, lasts)
        tables = self._cache.block_tables(plan.rows)
        plan = replace(plan, width=width, reach=reach, block_tables=tables)
        self._look_ahead(plan, width)
        return plan

    def _advance(self, plan: Plan, steps: int) -> None:
        self._counters["steps"] += steps
        if plan.width > 1:
            self._look_ahead(plan, steps * plan.width)
        else:
            self._rows.computed[plan.rows] += steps
            self._rows.length[plan.rows] += steps
            self._steps_left -= steps

    def _look_ahead(self, plan: Plan, tokens: int) -> None:
        """Until its results come, a row counts as having had every draft accepted."""
        rows, ahead = self._rows, self._lookahead
        assert ahead is not None
        ahead.in_flight += tokens
        stays = rows.epoch[plan.rows] == plan.epochs
        at, ends = plan.rows[stays], ahead.ends[stays]
        rows.computed[at], rows.length[at] = ends, ends + 1
        self._steps_left = ahead.room // plan.width
