"""Turns plans into launches of one model."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.execution import budget
from rollout.engine.execution.backends import for_graphs
from rollout.engine.execution.cuda_graphs import CudaGraphs, Staged, warmup_batches
from rollout.engine.execution.forward_context import PagedContext
from rollout.engine.execution.inputs import Inputs
from rollout.engine.execution.lora_pool import LoraPool
from rollout.engine.execution.routes import Routes
from rollout.engine.execution.scratch import Scratch
from rollout.engine.execution.step_output import ScoredGroup, StepOutput
from rollout.engine.models.layers import Decoder
from rollout.engine.parallel.group import TPGroup
from rollout.engine.scheduling.plan import LAST_DRAWN, Plan, ScoredRun
from rollout.engine.scheduling.scheduler import Limits
from rollout.engine.task import Task
from rollout.kernels.backend import Backend
from rollout.kernels.cuda.copies import upload, upload_into
from rollout.sampling.draw import Draw, LogitsRows
from rollout.sampling.logprobs import Report, head_logits, logit_scale, report
from rollout.sampling.params import ScoringParams
from rollout.sampling.sampler import Sampler


class ModelRunner:
    """A step is `launch` and then `finish`. Both queue work on the device, and neither waits."""

    def __init__(
        self,
        model: Decoder,
        backend: Backend,
        scratch: Scratch,
        limits: Limits,
        vocab_limit: int | None,
        adapters: LoraPool | None,
        stream: torch.cuda.Stream | None,
        team: TPGroup,
    ) -> None:
        self.model, self._backend, self._scratch, self._limits = model, backend, scratch, limits
        self._vocab_limit, self._stream, self._device = vocab_limit, stream, model.head.device
        self.adapters, self.team = adapters, team
        self._caches, self._tables = scratch.layer_caches(), scratch.rotary_tables.unbind()
        self._host_tables = model.rotary_tables(limits.length)
        self._routes = Routes(scratch.routes, limits.rows) if model.mixtures else None
        self._graphs: CudaGraphs | None = None
        self.sampler = Sampler(backend, scratch.sampler_state, model.vocab_size)

    def restore(self) -> None:
        """Fills in what a step needs of the scratch, whose contents a sleep loses."""
        self._scratch.rotary_tables.copy_(self._host_tables)
        if self.adapters is not None:
            self.adapters.restore()

    def capture_graphs(self) -> None:
        decodes = warmup_batches(self._limits, self.adapters is not None)
        self._compile(decodes)
        tuned = for_graphs(self._backend)

        def stage(inputs: Inputs) -> Staged:
            """Adapters overlap the product before them, which is safe only if that is ours."""
            return self._stage(self._backend if inputs.is_adapted else tuned, inputs)

        self._graphs = CudaGraphs(stage, decodes)

    def drop_graphs(self) -> None:
        self._graphs = None

    def launch(self, plan: Plan[Task]) -> Tensor:
        """Returns each token's hidden state, which is valid until the next call."""
        if arrivals := arriving_draws(plan):
            self.sampler.admit(arrivals)
            if self._routes is not None:
                self._routes.admit(arrivals)
        inputs = Inputs.of(plan)
        if self.adapters is not None:
            if plan.admitted:
                self.adapters.admit(plan)
            inputs = replace(inputs, is_adapted=self.adapters.is_used_by(plan.rows))
        return self.run(inputs, plan.copies)

    def run(self, inputs: Inputs, copies: tuple[tuple[int, int], ...]) -> Tensor:
        """The part of a launch that every rank takes. Only rank 0 knows the rows' state."""
        with self.team.in_step("run", inputs, copies):
            if copies:
                self._scratch.copy_pages(copies)
            if self._graphs is not None and self._graphs.covers(inputs):
                return self._graphs.run(inputs)
            return self._stage(self._backend, inputs).forward()

    def finish(self, plan: Plan[Task], hidden: Tensor, text: NDArray[np.int32]) -> StepOutput:
        """Draws and scores. `text` is as in `LogitsRows`."""
        by_settings: defaultdict[ScoringParams, list[ScoredRun[Task]]] = defaultdict(list)
        for run in plan.scoring:
            assert isinstance(run.sequence.task.settings, ScoringParams)
            by_settings[run.sequence.task.settings].append(run)
        scored = [self._score(plan, hidden, *group) for group in by_settings.items()]
        drawn = self._draw(plan, hidden, text) if len(plan.drawing) else None
        handle = StepOutput(plan, drawn, scored, self._routes.read(plan) if self._routes else None)
        if self._stream is not None:
            handle.track(self._stream)
        return handle

    def _compile(self, decodes: list[Inputs]) -> None:
        """Rehearses steps of many sizes, so that their kernels compile together and in advance."""
        backend, limits = self._backend, self._limits
        assert backend.compile_only is not None
        prefills = [min(2**power, limits.step_tokens, limits.length) for power in range(9, 14)]
        with backend.compile_only():
            for inputs in (*decodes, *(Inputs.idle([each]) for each in {*prefills})):
                zeros = np.zeros_like(inputs.spans.starts)
                logits = self._logits(self._stage(backend, inputs).forward()[: len(zeros)])
                self.sampler.sample(logits, LogitsRows(zeros, zeros, zeros, np.empty(0, np.int32)))

    def _stage(self, backend: Backend, inputs: Inputs) -> Staged:
        scratch, team = self._scratch, self.team
        gather = team.gather if team.size > 1 else None
        tokens, rows, positions, slots = upload_into(scratch.step_inputs, inputs.columns)
        attend = backend.plan_attention(
            inputs.spans, self.model.heads, scratch.attention_workspace, self._limits.length
        )

        def forward() -> Tensor:
            resolved = torch.where(tokens == LAST_DRAWN, self.sampler.last_tokens(rows), tokens)
            adapters = None
            if inputs.is_adapted and (pool := self.adapters):
                slot_of = team.broadcast(pool.slots_of(rows))
                adapters = backend.plan_adapters(slot_of, pool.slots), pool.by_linear
            step = PagedContext(
                backend, self._caches, positions, slots, self._tables, attend, adapters, gather
            )
            hidden = self.model(team.broadcast(resolved), step)
            if self._routes is not None:
                self._routes.write(slots, step.experts)
            return hidden

        return Staged(forward, 2 * attend.variant + inputs.is_adapted)

    def _logits(self, hidden: Tensor) -> Tensor:
        return head_logits(self._backend, hidden, self.model.head, self._vocab_limit)

    def _draw(self, plan: Plan[Task], hidden: Tensor, text: NDArray[np.int32]) -> Report:
        entries = plan.drawing
        if len(entries) < len(hidden):
            last = np.cumsum(plan.counts)[entries] - 1
            hidden = hidden.index_select(0, upload(last, self._device))
        lines = LogitsRows(plan.rows[entries], plan.ends[entries], plan.depths[entries], text)
        return self.sampler.sample(self._logits(hidden), lines)

    def _score(
        self, plan: Plan[Task], hidden: Tensor, settings: ScoringParams, runs: list[ScoredRun[Task]]
    ) -> ScoredGroup:
        ends = np.cumsum(plan.counts)
        places = [np.arange(-len(run.targets), 0) + ends[run.entry] for run in runs]
        targets = np.concatenate([run.targets for run in runs])
        pairs = upload(np.vstack((np.concatenate(places), targets), dtype=np.int32), self._device)
        ids = settings.logprob_token_ids
        chosen = upload(np.array([ids], np.int32), self._device) if ids else None

        def score(some: Tensor) -> Report:
            logits = self._logits(hidden.index_select(0, some[0]))
            scale = logits.new_full((len(logits),), logit_scale(settings.temperature))
            return report(
                self._backend, logits, scale, some[1], top=settings.top_logprobs,
                chosen=None if chosen is None else chosen.expand(len(logits), -1),
                entropy=settings.entropy,
            )  # fmt: skip

        parts = pairs.split(budget.scored_rows_at_once(self._device), dim=1)
        return ScoredGroup(runs, Report.joined([score(some) for some in parts]))


def arriving_draws(plan: Plan[Task]) -> list[tuple[int, Draw, NDArray[np.int32]]]:
    """The (row, draw, tokens so far) of each sample that the plan admits."""
    return [
        (row, job.task.settings, tokens)
        for row, job, tokens in plan.admitted
        if isinstance(job.task.settings, Draw)
    ]
