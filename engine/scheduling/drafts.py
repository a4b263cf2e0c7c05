"""Drafted tokens in a plan, and which of them turn out to be right.

Each is an entry of one token, as if it were a row of its own with the same pages. A step writes a
layer's KV before any token attends to it, so checking drafts is an ordinary decode step.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rollout.engine.scheduling.plan import Plan

DEPTH = 15
"""The most tokens drafted for a row in one step. With the row's own they fill a matmul tile."""

HEAD_DEPTH, HEAD_HORIZON = 7, 128
"""The most tokens that a draft head guesses in a step, and the tokens that a row has pages for."""


class Lookahead:
    """How far the rows may have come in a batch that drafts on the device."""

    def __init__(self, plan: Plan, reach: NDArray[np.int64], lasts: NDArray[np.int64]) -> None:
        """A row whose reach is its last position needs no more pages."""
        self.starts, self._reach, self._goes_on = plan.starts, reach, reach < lasts
        self.in_flight = 0  # The most tokens that the turns since `starts` draw for a row.

    @property
    def ends(self) -> NDArray[np.int64]:
        return np.minimum(self.starts + self.in_flight, self._reach)

    @property
    def room(self) -> int:
        """The tokens that every row surely has pages for."""
        return int((self._reach - self.ends)[self._goes_on].min(initial=HEAD_HORIZON))


def with_drafts(plan: Plan, counts: NDArray[np.int64], token_ids: NDArray[np.int32]) -> Plan:
    """Follows each entry of a decode step with the next `counts` of its row's `token_ids`."""
    entry = np.repeat(np.arange(len(counts)), counts + 1)
    depths = np.arange(len(entry)) - np.searchsorted(entry, entry)
    rows, starts = plan.rows[entry], plan.starts[entry] + depths
    return replace(
        plan,
        rows=rows,
        epochs=plan.epochs[entry],
        starts=starts,
        counts=plan.counts[entry],
        depths=depths,
        lora_slots=plan.lora_slots[entry],
        block_tables=plan.block_tables[:, entry],
        states=None if plan.states is None else plan.states[:, entry],
        token_ids=token_ids[rows, starts],
        drawing=np.arange(len(entry)),
        expert_counts=plan.expert_counts[entry],
        horizon=1,
        resumes=False,
    )


def confirmed(
    plan: Plan, drawn: NDArray[np.int32], is_broken: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """The entries up to which every draft of their row is the token that was drawn in its place."""
    is_wrong = np.append(False, (plan.token_ids[1:] != drawn[:-1]) | is_broken[:-1])
    wrongs = is_wrong.cumsum()
    is_confirmed: NDArray[np.bool_] = wrongs == wrongs[np.arange(len(wrongs)) - plan.depths]
    return is_confirmed
