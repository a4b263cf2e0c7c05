"""Adds drafts to the decode steps in which they are likely to pay."""

import numpy as np
from numpy.typing import NDArray

from rollout.engine.drafting.cost import StepCost, worthwhile_counts
from rollout.engine.drafting.drafter import Drafter, Tokens
from rollout.engine.drafting.model import ModelDrafter
from rollout.engine.drafting.suffix import SuffixDrafter
from rollout.engine.execution.worker import Worker
from rollout.engine.scheduling.plan import Plan
from rollout.engine.scheduling.scheduler import Scheduler
from rollout.sampling.sampler import Sampler


class Speculator:
    """Drafting needs every token so far, and the next plan needs the outcome. So a step with drafts
    overlaps no other, and the rest overlap as they do without speculation."""

    def __init__(self, drafter: Drafter, cost: StepCost, sampler: Sampler) -> None:
        self.drafter, self._cost, self._sampler = drafter, cost, sampler
        self._decoding: NDArray[np.int64] | None = None  # The rows, if the last step only decoded.

    @classmethod
    def of(cls, worker: Worker) -> "Speculator":
        """It times some steps, so the weights must be there and nothing staged."""
        limits, policy = worker.limits, worker.policy
        drafter = (
            ModelDrafter(worker.draft, limits) if worker.draft else SuffixDrafter(limits.table_rows)
        )
        return cls(drafter, StepCost.measured(policy.time_step, policy.timed_sizes), policy.sampler)

    def follow(self, plan: Plan) -> None:
        self._decoding = plan.rows[plan.depths == 0] if plan.only_decodes else None
        self.drafter.follow(plan)

    def learn(
        self,
        plan: Plan,
        kept: NDArray[np.int64],
        logprobs: NDArray[np.float32],
        scheduler: Scheduler,
    ) -> None:
        """`kept` indexes the draws whose tokens the scheduler has just committed."""
        entries, positions = (each[kept] for each in plan.draws())
        rows, token_ids = plan.rows[entries], scheduler.token_ids
        if (after_draft := plan.depths[entries] > 0).any():
            at = rows[after_draft], positions[after_draft]
            self._sampler.accept(*at, token_ids[at])
        self.drafter.learn(Tokens(rows, positions, token_ids), logprobs[kept])

    def is_worth_a_wait(self, scheduler: Scheduler) -> bool:
        """Whether the tokens so far promise drafts that repay waiting for the step in flight."""
        if (rows := self._decoding) is None:
            return False
        last = Tokens(rows, scheduler.known_lengths(rows) - 1, scheduler.token_ids)
        return bool(self._counts(last, scheduler, stalls=2).any())

    def extend(self, plan: Plan, scheduler: Scheduler) -> Plan:
        """Adds drafts to a decode step, if they pay. No other step may be in flight."""
        if not plan.only_decodes:
            return plan
        last = Tokens(plan.rows, plan.starts, scheduler.token_ids)
        if not (counts := self._counts(last, scheduler, stalls=1)).any():
            return plan
        plan, counts = scheduler.reserve(plan, counts)
        if not counts.any():
            return plan
        return scheduler.add_drafts(
            plan, counts, self.drafter.draft(last, counts, plan.block_tables[0])
        )

    def _counts(self, last: Tokens, scheduler: Scheduler, stalls: int) -> NDArray[np.int64]:
        if (spare := scheduler.limits.entries - len(last.rows)) == 0:
            return np.zeros_like(last.rows)
        chances, per_depth = self.drafter.chances(last), self.drafter.seconds_per_depth
        return worthwhile_counts(
            chances, self._cost, spare=spare, per_depth=per_depth, stalls=stalls
        )
