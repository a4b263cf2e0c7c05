"""One step's attention, planned once for each shape of heads that the model has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from rollout.engine.models.layers.decoder import Stack
from rollout.kernels.backend import Backend
from rollout.kernels.layout import PAGE, Attend, Heads, Spans


class StepAttention(NamedTuple):
    attend: Attend
    slot_mappings: Tensor  # [cache groups, tokens]


class AttentionPlan:
    """A shape with `n` shares to a page sees the pool as `n` times as many pages, and uses every
    `n`-th. So its kernels need to know nothing of the others."""

    def __init__(
        self,
        backend: Backend,
        model: Stack,
        spans: Spans,
        workspaces: Sequence[Tensor],
        length: int,
    ) -> None:
        self._shares, plans = model.head_shapes, {}
        for (heads, shares), workspace in zip(self._shares.items(), workspaces, strict=True):
            own = spans if shares == 1 else replace(spans, block_tables=spans.block_tables * shares)
            plans[heads] = backend.plan_attention(own, heads, workspace, length)
        self.variant = max(each.variant for each in plans.values())  # So that few graphs serve.
        self._plans = {heads: each.in_variant(self.variant) for heads, each in plans.items()}

    def at(self, positions: Tensor, is_live: Tensor, slots: Tensor) -> dict[Heads, StepAttention]:
        """As `Attend.at`, with the step's slot mappings."""
        return {
            heads: StepAttention(
                self._plans[heads].at(positions, is_live),
                slots if shares == 1 else slots.add(slots // PAGE, alpha=PAGE * (shares - 1)),
            )
            for heads, shares in self._shares.items()
        }
