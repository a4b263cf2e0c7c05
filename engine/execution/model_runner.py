"""Runs one model on a plan: lays out its inputs, runs its layers, and samples or scores."""

from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.execution import budget
from rollout.engine.execution.backends import for_graphs
from rollout.engine.execution.cuda_graphs import CudaGraphs, Staged, warmup_batches
from rollout.engine.execution.forward_context import PagedContext
from rollout.engine.execution.inputs import Inputs, slot_mapping
from rollout.engine.execution.lora_pool import LoraPool
from rollout.engine.execution.scratch import Scratch
from rollout.engine.execution.step_output import StepOutput
from rollout.engine.models.layers import Decoder
from rollout.engine.parallel.group import TPGroup
from rollout.engine.scheduling.plan import LAST_DRAWN, Plan, ScoredRun
from rollout.engine.scheduling.scheduler import Limits
from rollout.kernels.backend import Backend
from rollout.kernels.cuda.copies import upload, upload_into
from rollout.kernels.layout import unroll
from rollout.sampling.inputs import LogitsRows
from rollout.sampling.logprobs import Report, head_logits, logit_scale, report
from rollout.sampling.params import SamplingParams, ScoringParams
from rollout.sampling.sampler import Sampler
from rollout.weights.store import WeightStore


class ModelRunner:
    """A step is `forward` and then `sample`. Both queue work on the device, and neither waits."""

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
    ) -> None:
        self.model, self._backend, self._scratch, self._limits = model, backend, scratch, limits
        self._vocab_limit, self._stream, self._device = vocab_limit, stream, store.device
        self.store, self.adapters, self.tp_group = store, adapters, tp_group
        self._caches = scratch.layer_caches()
        self._tables = dict(zip(model.ropes, scratch.rope_tables, strict=True))
        self._host_tables = model.rope_tables(limits.length)
        self._graphs: CudaGraphs | None = None
        self.sampler = Sampler(backend, scratch.sampler_state, model.vocab_size)

    def forward(self, plan: Plan) -> Tensor:
        """Returns each token's hidden state, which is valid until the next call."""
        if arrivals := plan.new_samples():
            self.sampler.admit(arrivals)
        return self.run(Inputs.of(plan), plan.copies)

    def run(self, inputs: Inputs, copies: tuple[tuple[int, int], ...]) -> Tensor:
        """The part of `forward` that every tensor-parallel rank takes."""
        with self.tp_group.collective_rpc_async("run", inputs=inputs, copies=copies):
            if copies:
                self._scratch.copy_pages(copies)
            if self._graphs is not None and self._graphs.covers(inputs):
                return self._graphs.run(inputs)
            return self._stage(self._backend, inputs).forward()

    def sample(self, plan: Plan, hidden: Tensor, token_ids: NDArray[np.int32]) -> StepOutput:
        """Draws and scores. `token_ids` is as in `LogitsRows`."""
        by_settings: defaultdict[SamplingParams, list[ScoredRun]] = defaultdict(list)
        for run in plan.scoring:
            by_settings[run.sequence.params].append(run)
        scored = [(runs, self._score(plan, hidden, runs)) for runs in by_settings.values()]
        drawn = self._draw(plan, hidden, token_ids) if len(plan.drawing) else None
        experts = self._experts(plan) if plan.expert_counts.any() else None
        return StepOutput(plan, drawn, scored, experts, self._stream)

    def restore(self) -> None:
        """Fills in what a step needs of the scratch, whose contents a sleep loses."""
        self._scratch.rope_tables.copy_(self._host_tables)
        if self.adapters is not None:
            self.adapters.restore()

    def capture_graphs(self) -> None:
        decodes = warmup_batches(self._limits, self.adapters is not None)
        self._compile(decodes)
        tuned = for_graphs(self._backend)

        def stage(inputs: Inputs) -> Staged:
            """LoRA kernels use programmatic dependent launch, so the GEMM before them must be
            ours, not cuBLAS."""
            return self._stage(self._backend if inputs.has_lora else tuned, inputs)

        self._graphs = CudaGraphs(stage, decodes)

    def drop_graphs(self) -> None:
        self._graphs = None

    def _compile(self, decodes: list[Inputs]) -> None:
        """Goes through warm-up batches without launching, so that their kernels compile at once."""
        backend, limits = self._backend, self._limits
        prefills = [min(2**power, limits.step_tokens, limits.length) for power in range(9, 14)]
        with backend.compile_only():
            for inputs in (
                *decodes,
                *(Inputs.idle(len(limits.groups), [each]) for each in {*prefills}),
            ):
                zeros = np.zeros_like(inputs.spans.starts)
                logits = self._logits(self._stage(backend, inputs).forward()[: len(zeros)])
                self.sampler.sample(logits, LogitsRows(zeros, zeros, zeros, np.empty(0, np.int32)))

    def _stage(self, backend: Backend, inputs: Inputs) -> Staged:
        """Copies the inputs to their fixed addresses, from which a CUDA graph can read them."""
        scratch, tp_group = self._scratch, self.tp_group
        gather = tp_group.gather if tp_group.size > 1 else None
        tokens, rows, positions, lora_slots, *slots = upload_into(
            scratch.step_inputs, inputs.columns
        )
        attend = backend.plan_attention(
            inputs.spans, self.model.heads, scratch.attention_workspace, self._limits.length
        )

        def forward() -> Tensor:
            resolved = torch.where(tokens == LAST_DRAWN, self.sampler.last_tokens(rows), tokens)
            adapters = None
            if inputs.has_lora and (pool := self.adapters):
                slot_of = lora_slots % (pool.slots + 1)  # To the kernels, `slots` means none.
                adapters = backend.plan_adapters(slot_of, pool.slots), pool.by_linear
            step = PagedContext(
                backend, self.store, self._caches, positions, slots, self._tables, attend, adapters,
                gather,
            )  # fmt: skip
            embeddings = self.store[self.model.embedding].index_select(
                0, tp_group.broadcast(resolved)
            )
            hidden = self.model(embeddings, step)
            if step.experts:
                chosen = torch.stack(step.experts, 1).to(scratch.routes.dtype)
                scratch.routes.flatten(0, 1).index_copy_(0, slots[0].long(), chosen)
            return hidden

        return Staged(forward, 2 * attend.variant + inputs.has_lora)

    def _logits(self, hidden: Tensor) -> Tensor:
        return head_logits(self._backend, hidden, self.store[self.model.head], self._vocab_limit)

    def _draw(self, plan: Plan, hidden: Tensor, token_ids: NDArray[np.int32]) -> Report:
        entries = plan.drawing
        if len(entries) < len(hidden):
            last = np.cumsum(plan.counts)[entries] - 1
            hidden = hidden.index_select(0, upload(last, self._device))
        rows = LogitsRows(plan.rows[entries], plan.ends[entries], plan.depths[entries], token_ids)
        return self.sampler.sample(self._logits(hidden), rows)

    def _score(self, plan: Plan, hidden: Tensor, runs: list[ScoredRun]) -> Report:
        """The runs have the same settings."""
        ends, params = np.cumsum(plan.counts), runs[0].sequence.params
        assert isinstance(params, ScoringParams)
        places = [np.arange(-len(run.targets), 0) + ends[run.entry] for run in runs]
        targets = np.concatenate([run.targets for run in runs])
        pairs = upload(np.vstack((np.concatenate(places), targets), dtype=np.int32), self._device)
        ids = params.logprob_token_ids
        chosen = upload(np.array([ids], np.int32), self._device) if ids else None

        def score(some: Tensor) -> Report:
            logits = self._logits(hidden.index_select(0, some[0]))
            scale = logits.new_full((len(logits),), logit_scale(params.temperature))
            return report(
                self._backend, logits, scale, some[1], top=params.top_logprobs,
                chosen=None if chosen is None else chosen.expand(len(logits), -1),
                entropy=params.entropy,
            )  # fmt: skip

        parts = pairs.split(budget.scored_rows_at_once(self._device), dim=1)
        return Report.joined([score(some) for some in parts])

    def _experts(self, plan: Plan) -> Tensor:
        """They are kept by slot, as KV is, so a prefix hit brings its tokens' experts too."""
        row, nth = unroll(plan.expert_counts)
        entry = plan.drawing[row]
        positions = plan.ends[entry] - plan.expert_counts[row] + nth
        slots = upload(slot_mapping(plan.block_tables, entry, positions)[0], self._device)
        return self._scratch.routes.flatten(0, 1).index_select(0, slots)
