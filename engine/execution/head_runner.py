"""Runs a draft head. It follows every step of the policy, which keeps its own KV whole.

Its token at a position is the policy's state there and the token after it. So it follows a step on
that step's pages and positions, and its KV is shared, copied and saved with the policy's.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.execution.attention_plan import AttentionPlan
from rollout.engine.execution.cuda_graphs import CudaGraphs, Launch
from rollout.engine.execution.forward_context import PagedContext
from rollout.engine.execution.inputs import Inputs
from rollout.engine.execution.scratch import HeadScratch, PassBuffers
from rollout.engine.models.heads import Head
from rollout.engine.scheduling.plan import Plan
from rollout.engine.scheduling.scheduler import Limits
from rollout.kernels.backend import Backend
from rollout.kernels.batch import LAST_DRAWN
from rollout.kernels.cuda.copies import upload_into
from rollout.sampling.logprobs import head_logits
from rollout.weights.store import WeightStore

_FIRST_MISSES, _MOST_MISSES = 16, 1024


class DraftVocabulary:
    """The ids that the policy has drawn most. Until it has drawn enough, the lowest ones, which in
    a BPE vocabulary are the most frequent."""

    def __init__(self, vocab_size: int, size: int) -> None:
        self._scores, self._size = -np.arange(vocab_size) / vocab_size, size
        self._is_listed = np.arange(vocab_size) < size
        self._misses, self._patience = 0, _FIRST_MISSES

    @property
    def is_outdated(self) -> bool:
        return self._misses >= self._patience

    def count(self, tokens: NDArray[np.int32]) -> None:
        np.add.at(self._scores, tokens, 1.0)
        self._misses += int(np.count_nonzero(~self._is_listed[tokens]))

    def choose(self) -> NDArray[np.int64]:
        if self.is_outdated:
            self._is_listed[:] = False
            self._is_listed[np.argpartition(-self._scores, self._size - 1)[: self._size]] = True
            self._misses, self._patience = 0, min(2 * self._patience, _MOST_MISSES)
        return np.flatnonzero(self._is_listed)


class HeadRunner:
    _following: Launch

    def __init__(
        self,
        head: Head,
        store: WeightStore,
        backend: Backend,
        scratch: HeadScratch,
        limits: Limits,
        policy_tables: tuple[Tensor, Tensor],  # Its embedding and its output layer.
    ) -> None:
        self.head, self.backend, self.scratch, self.graphs = head, backend, scratch, CudaGraphs([])
        self._store, self._limits = store, limits
        self._embedding = store[head.embedding] if head.embedding else policy_tables[0]
        self._policy_output = policy_tables[1]
        self._output = store[head.output] if head.output else scratch.output
        self._caches = scratch.pool.layer_caches()
        self._tables = scratch.rope_tables
        self._host_tables = head.rope_tables(limits.length)
        self.vocabulary = DraftVocabulary(len(self._policy_output), len(scratch.ids))
        self.weights_changed = True

    def taps(self, tokens: int) -> list[tuple[int, Tensor]]:
        """Where a step of the policy puts the states that the head reads."""
        parts = self.scratch.tapped[:tokens].chunk(len(self.head.taps), 1)
        return list(zip(self.head.taps, parts, strict=True))

    def stage(
        self, plan: Plan, inputs: Inputs, token_ids: NDArray[np.int32], state: Tensor
    ) -> None:
        """For a plan without drafts, whose `inputs` the policy ran. `state` is the sampler's."""
        self.scratch.pool.copy(plan.copies)
        lasts, columns = np.cumsum(plan.counts) - 1, inputs.columns.copy()
        columns[0, :-1], columns[0, lasts] = inputs.columns[0, 1:], token_ids[plan.rows, plan.ends]
        columns[0, lasts[plan.drawing]] = LAST_DRAWN
        targets = np.zeros(inputs.tokens, np.int64)
        targets[lasts] = plan.rows
        upload_into(self.scratch.targets, targets)
        self._following = self.stage_follow(replace(inputs, columns=columns), state)

    def follow(self) -> None:
        """Call it after each step's draws."""
        self.graphs.run(self._following)

    def stage_follow(self, inputs: Inputs, state: Tensor) -> Launch:
        scratch, tokens = self.scratch, inputs.tokens

        def projected(context: PagedContext) -> Tensor:
            return self.head.project(scratch.tapped[:tokens], context)

        kind = "follow" if inputs.is_decode else "prefill"
        return self._stage(kind, inputs, scratch.follow, state, projected, scratch.targets[:tokens])

    def stage_extend(self, inputs: Inputs, state: Tensor, rows: Tensor) -> Launch:
        """A token of each of these rows, from the head's own last state."""
        states = self.scratch.states
        return self._stage(
            "extend", inputs, self.scratch.extend, state, lambda _: states[rows], rows
        )

    def logits(self, rows: Tensor) -> Tensor:
        """Of these rows' next tokens, over `scratch.ids`."""
        states = self.scratch.states[rows]
        if norm := self.head.output_norm:
            states, _ = self.backend.add_rms_norm(states, None, self._store[norm.weight], norm.eps)
        cap = None if self.head.output else self.head.policy_cap
        return head_logits(self.backend, states, self._output, cap, None)

    def refresh_vocabulary(self) -> None:
        scratch, offsets = self.scratch, self.head.id_offsets
        if offsets and self.weights_changed:
            torch.arange(len(scratch.ids), out=scratch.ids).add_(self._store[offsets])
        elif not offsets and (self.weights_changed or self.vocabulary.is_outdated):
            ids = upload_into(scratch.ids, self.vocabulary.choose())
            torch.index_select(self._policy_output, 0, ids, out=scratch.output)
        self.weights_changed = False

    def restore(self) -> None:
        for rope, table in self._tables.items():
            table.copy_(self._host_tables[rope])
        self.weights_changed = True

    def _stage(
        self,
        kind: str,
        inputs: Inputs,
        buffers: PassBuffers,
        state: Tensor,
        source: Callable[[PagedContext], Tensor],
        targets: Tensor,
    ) -> Launch:
        backend, columns = self.backend, upload_into(buffers.inputs, inputs.columns)
        attend = AttentionPlan(
            backend, self.head, inputs.spans, buffers.attention, self._limits.length
        )

        def launch() -> None:
            current = backend.next_inputs(columns, state)
            (tokens, is_live, positions), slots = current[:3], current[3:]
            context = PagedContext(
                backend, self._store, self._caches, {}, positions, self._tables,
                attend.at(positions, is_live, slots),
            )  # fmt: skip
            embeddings = self._embedding.index_select(0, tokens)
            self.scratch.states.index_copy_(
                0, targets, self.head(embeddings, source(context), context)
            )

        return Launch(launch, (kind, inputs.tokens, attend.variant))
