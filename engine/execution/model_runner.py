"""Runs one model on a plan: lays out its inputs, runs its layers, and samples or scores."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.execution import budget
from rollout.engine.execution.attention_plan import AttentionPlan
from rollout.engine.execution.backends import for_graphs
from rollout.engine.execution.cuda_graphs import CudaGraphs, Launch, batch_sizes, warmup_batches
from rollout.engine.execution.draft_batch import DraftBatch
from rollout.engine.execution.forward_context import PagedContext
from rollout.engine.execution.head_runner import HeadRunner
from rollout.engine.execution.inputs import LORA_COLUMN, Inputs, slot_mapping
from rollout.engine.execution.lora_pool import LoraPool
from rollout.engine.execution.scratch import Scratch
from rollout.engine.execution.step_output import StepOutput
from rollout.engine.models.layers import Decoder
from rollout.engine.parallel.group import TPGroup
from rollout.engine.scheduling.plan import Copies, Plan, ScoredRun
from rollout.engine.scheduling.scheduler import Limits
from rollout.kernels.backend import Backend
from rollout.kernels.cuda.copies import upload, upload_into
from rollout.kernels.layout import unroll
from rollout.kernels.recurrent import Runs, run_table
from rollout.sampling.inputs import LogitsRows
from rollout.sampling.logprobs import (
    Report,
    head_logits,
    head_values,
    joined_ids,
    logit_scale,
    report,
)
from rollout.sampling.params import SamplingParams, ScoringParams
from rollout.sampling.sampler import Sampler, StagedDraw
from rollout.weights.store import WeightStore


class ModelRunner:
    """A turn is `forward` and then `sample`. Both queue work on the device, and neither waits.

    A batch is staged once, at fixed addresses. Each launch then takes a step and moves the batch on
    to the next, so a plan that resumes it uploads nothing.
    """

    _staged_model: Launch
    _staged_draw: StagedDraw
    _inputs: Inputs

    def __init__(
        self,
        model: Decoder,
        store: WeightStore,
        backend: Backend,
        scratch: Scratch,
        limits: Limits,
        vocab_limit: int | None,
        adapters: LoraPool | None,
        stream: torch.cuda.Stream | None,
        tp_group: TPGroup,
        head: HeadRunner | None = None,
    ) -> None:
        self.model, self._backend, self._scratch, self._limits = model, backend, scratch, limits
        self._vocab_limit, self._stream, self._device = vocab_limit, stream, store.device
        self.store, self.adapters, self.tp_group = store, adapters, tp_group
        self._caches = scratch.pool.layer_caches()
        layers = (each.index for each in model.recurrent_layers)
        self._states = dict(zip(layers, scratch.states.layers, strict=True))
        self._tables = scratch.rope_tables
        self._host_tables = model.rope_tables(limits.length)
        self._graphs = CudaGraphs([])
        self.sampler = Sampler(backend, scratch.sampler, limits.turn_draws)
        self.head = head
        self.drafts = DraftBatch(head, self.sampler, scratch.step.inputs) if head else None

    def forward(self, plan: Plan) -> Tensor:
        """The turn's first step. Returns each token's hidden state, valid until the next step."""
        if plan.resumes:
            return self.run_again()
        if arrivals := plan.new_samples():
            self.sampler.admit(arrivals)
        return self.run(Inputs.of(plan), plan.copies, plan.state_copies)

    def run(self, inputs: Inputs, copies: Copies, state_copies: Copies) -> Tensor:
        """This, `stage` and `run_again` are what every tensor-parallel rank does of a step."""
        with self.tp_group.collective_rpc_async(
            "run", inputs=inputs, copies=copies, state_copies=state_copies
        ):
            self._load(inputs, copies, state_copies)
            return self._run_model()

    def stage(self, inputs: Inputs, state_copies: Copies) -> None:
        """Leaves the first step to `run_again` too."""
        with self.tp_group.collective_rpc_async("stage", inputs=inputs, state_copies=state_copies):
            self._load(inputs, (), state_copies)

    def run_again(self) -> Tensor:
        with self.tp_group.collective_rpc_async("run_again"):
            return self._run_model()

    def sample(self, plan: Plan, hidden: Tensor, token_ids: NDArray[np.int32]) -> StepOutput:
        """Draws and scores, and takes the turn's other steps. `token_ids` is as in `LogitsRows`."""
        by_settings: defaultdict[SamplingParams, list[ScoredRun]] = defaultdict(list)
        for run in plan.scoring:
            by_settings[run.sequence.params].append(run)
        scored = [(runs, self._score(plan, hidden, runs)) for runs in by_settings.values()]
        if self.head is not None and not plan.resumes:
            self.head.stage(plan, self._inputs, token_ids, self.sampler.buffers.state)
        if len(plan.drawing) and not plan.resumes:
            self._stage_draw(plan, hidden, token_ids)

        def step(nth: int) -> None:
            if nth:
                self.run_again()
            if len(plan.drawing):
                self._graphs.run(self._staged_draw)
            if self.head is not None:
                self.head.follow()

        return self._take_steps(plan, step, scored)

    def speculate(self, plan: Plan, token_ids: NDArray[np.int32]) -> StepOutput:
        """A whole turn under the draft head."""
        drafts, width = self.drafts, plan.width
        assert drafts is not None
        if not plan.resumes:
            entry, depths = unroll(np.full(len(plan.rows), width))
            states = drafts.first_state + np.arange(len(entry))
            self.stage(Inputs.of_drafts(plan, width, states), plan.state_copies)
            rows = LogitsRows(plan.rows[entry], plan.ends[entry], depths, token_ids, states)
            self._staged_draw = self.sampler.stage(rows, self._inputs.tokens)
            drafts.stage(plan, self._inputs)

        def step(nth: int) -> None:
            drafts.propose(width)
            self.run_again()
            self._graphs.run(self._staged_draw)
            drafts.accept()

        return self._take_steps(plan, step, [])

    @property
    def timed_sizes(self) -> list[int]:
        return self._graphs.sizes or sorted({min(n, self._limits.entries) for n in (1, 16, 32, 64)})

    def time_step(self, size: int) -> tuple[float, float]:
        """The seconds to stage a decode step and to run it. Whatever was staged is lost. Its tokens
        differ, so that they go to different experts."""
        idle, began = Inputs.idle(len(self._limits.groups), [1] * size), time.perf_counter()
        columns = idle.columns.copy()
        columns[0], columns[1] = np.arange(size) * 7919 % self.model.vocab_size, 1
        self.stage(replace(idle, columns=columns), ())
        draw, staging = next(self.sampler.warmups(size)), time.perf_counter() - began
        of_head = self.drafts.rehearsal(idle, guesses=False) if self.drafts else []
        return staging, self._seconds([self.run_again, lambda: self._graphs.run(draw), *of_head])

    def time_guess(self, size: int) -> tuple[float, float]:
        assert self.drafts is not None
        idle = Inputs.idle(len(self._limits.groups), [1] * size)
        return 0.0, self._seconds(self.drafts.rehearsal(idle, guesses=True))

    def restore(self) -> None:
        """Fills in what a step needs of the scratch, whose contents a sleep loses."""
        for rope, table in self._tables.items():
            table.copy_(self._host_tables[rope])
        if self.adapters is not None:
            self.adapters.restore()
        if self.head is not None:
            self.head.restore()

    def capture_graphs(self) -> None:
        sizes = batch_sizes(self._limits)
        decodes = warmup_batches(self._limits, self.adapters is not None)
        self._compile(decodes)
        self._graphs, tuned = CudaGraphs(sizes), for_graphs(self._backend)
        for inputs in decodes:
            # LoRA kernels use programmatic dependent launch, so the GEMM before them must be ours.
            self._graphs.capture(self._stage(self._backend if inputs.has_lora else tuned, inputs))
        for size in reversed(sizes) if self.tp_group.rank == 0 else ():
            for draw in self.sampler.warmups(size):
                self._graphs.capture(draw)
        if self.drafts is not None:
            self.drafts.capture_graphs(sizes, warmup_batches(self._limits, False))

    def drop_graphs(self) -> None:
        self._graphs = CudaGraphs([])
        if self.head is not None:
            self.head.graphs = CudaGraphs([])

    def _load(self, inputs: Inputs, copies: Copies, state_copies: Copies) -> None:
        self._scratch.pool.copy(copies)
        self._scratch.states.copy(state_copies)
        if inputs.is_decode:
            inputs = inputs.padded(self._graphs.padded_size(inputs.tokens))
        self._inputs, self._staged_model = inputs, self._stage(self._backend, inputs)

    def _run_model(self) -> Tensor:
        hidden: Tensor = self._graphs.run(self._staged_model)
        return hidden

    def _take_steps(
        self, plan: Plan, step: Callable[[int], None], scored: list[tuple[list[ScoredRun], Report]]
    ) -> StepOutput:
        drawn, nearly_done = (
            self._staged_draw.results(plan.steps) if len(plan.drawing) else None,
            None,
        )
        for nth in range(plan.steps):
            if nth and nth == plan.steps * 2 // 3 and self._stream is not None:
                nearly_done = self._stream.record_event()
            step(nth)
        experts = self._experts(plan) if np.count_nonzero(plan.expert_counts) else None
        return StepOutput(plan, drawn, scored, experts, self._stream, nearly_done)

    def _seconds(self, launches: Iterable[Callable[[], object]]) -> float:
        def now() -> float:
            if self._stream is not None:
                self._stream.synchronize()
            return time.perf_counter()

        began = now()
        for launch in launches:
            launch()
        return now() - began

    def _compile(self, decodes: list[Inputs]) -> None:
        """Goes through warm-up batches without launching, so that their kernels compile at once."""
        backend, limits = self._backend, self._limits
        sizes = {min(2**power, limits.step_tokens, limits.length) for power in range(9, 14)}
        prefills = [[size] for size in sizes]
        if self._states:  # The recurrence is divided by how many runs there are.
            prefills += [[2] * runs for runs in (2, 4, 16) if 2 * runs <= limits.step_tokens]
        with backend.compile_only():
            for draw in self.sampler.warmups(1):
                draw.launch()
            for inputs in (*decodes, *(Inputs.idle(len(limits.groups), n) for n in prefills)):
                self._stage(backend, inputs).launch()

    def _stage(self, backend: Backend, inputs: Inputs) -> Launch:
        """Uploads the inputs. A decode step ends with the head, as all its tokens usually draw."""
        scratch, tp_group, is_decode = self._scratch, self.tp_group, inputs.is_decode
        ranks = tp_group if tp_group.size > 1 else None
        columns = upload_into(scratch.step.inputs, inputs.columns)
        attend = AttentionPlan(
            backend, self.model, inputs.spans, scratch.step.attention, self._limits.length
        )
        runs, counts = None, inputs.spans.counts
        if self._states:
            table = upload_into(scratch.run_table, run_table(counts, *inputs.states))
            runs = Runs.of(table, len(counts), inputs.spans.leading_singles)

        def launch() -> Tensor:
            current = backend.next_inputs(columns, scratch.sampler.state)
            tp_group.broadcast(current)  # Only rank 0 draws.
            (tokens, is_live, positions), slots = current[:3], current[3:]
            adapters = recurrence = None
            if runs is not None:
                recurrence = backend.plan_recurrence(runs, positions, is_live, scratch.states.bases)
            if inputs.has_lora and (pool := self.adapters):
                slot_of = columns[LORA_COLUMN] % (pool.slots + 1)  # To kernels, `slots` means none.
                adapters = backend.plan_adapters(slot_of, pool.slots), pool.by_linear
            step = PagedContext(
                backend, self.store, self._caches, self._states, positions, self._tables,
                attend.at(positions, is_live, slots), recurrence, adapters, ranks,
            )  # fmt: skip
            taps = self.head.taps(len(tokens)) if self.head else ()
            hidden = self.model(
                self.store[self.model.embedding].index_select(0, tokens), step, taps
            )
            if step.experts:
                chosen = torch.stack(step.experts, 1).to(scratch.pool.routes.dtype)
                scratch.pool.routes.flatten(0, 1).index_copy_(0, slots[0].long(), chosen)
            if is_decode and tp_group.rank == 0 and not self.model.has_scalar_head:
                self._logits(hidden, scratch.sampler.logits[: len(hidden)])
            return hidden

        return Launch(launch, (inputs.tokens, attend.variant, inputs.has_lora, is_decode))

    def _logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        head = self.store[self.model.head]
        return head_logits(
            self._backend, hidden, head, self.model.logit_cap, self._vocab_limit, out
        )

    def _stage_draw(self, plan: Plan, hidden: Tensor, token_ids: NDArray[np.int32]) -> None:
        entries = plan.drawing
        if len(entries) < len(plan.token_ids):
            last = upload(np.cumsum(plan.counts)[entries] - 1, self._device)
            self._logits(hidden.index_select(0, last), self._scratch.sampler.logits[: len(last)])
        rows = LogitsRows(plan.rows[entries], plan.ends[entries], plan.depths[entries], token_ids)
        self._staged_draw = self.sampler.stage(rows, self._graphs.padded_size(len(entries)))

    def _score(self, plan: Plan, hidden: Tensor, runs: list[ScoredRun]) -> Report:
        """The runs have the same settings."""
        ends, params = np.cumsum(plan.counts), runs[0].sequence.params
        assert isinstance(params, ScoringParams)
        places = [np.arange(-len(run.targets), 0) + ends[run.entry] for run in runs]
        targets = np.concatenate([run.targets for run in runs])
        pairs = upload(np.vstack((np.concatenate(places), targets), dtype=np.int32), self._device)
        if (model := self.model).has_scalar_head:  # Its values go where logprobs would.
            head = self.store[model.head], self.store[model.head_bias] if model.head_bias else None
            values = head_values(self._backend, hidden.index_select(0, pairs[0]), *head)
            return Report(pairs[1, :, None], values[:, None])
        chosen = upload(_chosen_ids(plan, runs), self._device).expand(len(targets), -1)

        def score(some: Tensor, ids: Tensor) -> Report:
            logits = self._logits(hidden.index_select(0, some[0]))
            scale = logits.new_full((len(logits),), logit_scale(params.temperature))
            return report(
                self._backend, logits, scale, some[1], top=params.top_logprobs, chosen=ids,
                entropy=params.entropy,
            )  # fmt: skip

        size = budget.scored_rows_at_once(self._device)
        return Report.joined(list(map(score, pairs.split(size, dim=1), chosen.split(size))))

    def _experts(self, plan: Plan) -> Tensor:
        """They are kept by slot, as KV is, so a prefix hit brings its tokens' experts too."""
        row, nth = unroll(replace(plan, steps=plan.steps * plan.width).experts_reported())
        entry = plan.drawing[row]
        positions = plan.ends[entry] - plan.expert_counts[row] + nth
        if plan.reach is not None:
            positions = np.minimum(positions, plan.reach[entry] - 1)
        slots = upload(slot_mapping(plan.block_tables, entry, positions)[0], self._device)
        return self._scratch.pool.routes.flatten(0, 1).index_select(0, slots)


def _chosen_ids(plan: Plan, runs: list[ScoredRun]) -> NDArray[np.int32]:
    """A row for each of the runs' targets, or one for them all."""
    if everywhere := runs[0].sequence.params.logprob_token_ids:
        return np.array([everywhere], np.int32)
    tables = []
    for run in runs:
        params, count = run.sequence.params, len(run.targets)
        assert isinstance(params, ScoringParams)
        stop, own = plan.starts[run.entry] + plan.counts[run.entry] + 1, params.ids_by_position
        stop -= len(run.sequence.prompt)
        tables.append(np.empty((count, 0), np.int32) if own is None else own[stop - count : stop])
    return joined_ids(tables)
