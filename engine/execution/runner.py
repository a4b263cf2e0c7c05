"""Owns the device: builds the model there, and turns plans into launches."""

from collections import defaultdict
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollout.engine.execution import budget
from rollout.engine.execution.backends import choose_backend, for_graphs
from rollout.engine.execution.graphs import Graphs, Staged, rehearsals
from rollout.engine.execution.handle import Handle, ScoredGroup
from rollout.engine.execution.inputs import Inputs
from rollout.engine.execution.memory import KV_CACHE, Memory
from rollout.engine.execution.regions import Carver
from rollout.engine.execution.scratch import Scratch
from rollout.engine.execution.step import PagedStep
from rollout.engine.models.layers import Decoder
from rollout.engine.models.registry import build_model
from rollout.engine.options import Options
from rollout.engine.scheduling.plan import LAST_DRAWN, Plan, ScoredRun
from rollout.engine.task import Task
from rollout.errors import ModelError
from rollout.kernels.backend import Backend
from rollout.kernels.transfer import upload, upload_into
from rollout.sampling.logprobs import Report, logit_scale, report
from rollout.sampling.params import ScoringParams
from rollout.sampling.sampler import Draw, Sampler
from rollout.weights.layout import Layout


class Runner:
    """Create and use it on one thread, whose current device and stream it sets."""

    def __init__(self, config: Any, options: Options) -> None:
        self._device = options.device
        self._stream = None
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
            self._stream = torch.cuda.Stream()
            torch.cuda.set_stream(self._stream)

        sizer = Carver()
        outline, _ = _declare(config, sizer, options)
        self._backend = backend = choose_backend(outline, options)
        self.limits = budget.choose_limits(outline, backend, sizer.size, options)
        kv_bytes = budget.scratch_bytes(outline, backend, self.limits)
        try:
            self.memory = Memory(sizer.size, kv_bytes, self._device)
        except (torch.OutOfMemoryError, OSError) as error:
            raise ModelError(
                f"{self._device} has no room for {sizer.size / 2**30:.2f} GiB of weights and "
                f"{kv_bytes / 2**30:.2f} GiB of KV pool; lower memory or kv_tokens"
            ) from error

        self._graphs: Graphs | None = None
        try:
            self._model, self.layout = _declare(config, Carver(self.memory.weights), options)
            self._scratch = Scratch.carve(Carver(self.memory.kv), self._model, backend, self.limits)
            self._caches = self._scratch.layer_caches()
            self._rotary_table = self._model.rotary.table(self.limits.length)
            self._scratch.rotary_table.copy_(self._rotary_table)
            self._sampler = Sampler(backend, self._scratch.sampler_state, self._model.vocab_size)
            if self._stream is not None and options.cuda_graphs:
                self._compile()
                self._graphs = Graphs(partial(self._stage, for_graphs(backend)), self.limits)
                self._return_cached_blocks()
            self.synchronize()
        except BaseException:
            self.close()
            raise

    def launch(self, plan: Plan[Task]) -> Handle:
        """Queues one step on the device, and does not wait for it."""
        if plan.copies:
            self._scratch.copy_pages(plan.copies)
        arrivals = [
            (row, job.task.settings, tokens)
            for row, job, tokens in plan.admitted
            if isinstance(job.task.settings, Draw)
        ]
        if arrivals:
            self._sampler.admit(arrivals)

        inputs = Inputs.of(plan)
        if self._graphs is not None and self._graphs.covers(inputs):
            hidden = self._graphs.run(inputs)
        else:
            hidden = self._stage(self._backend, inputs).forward()

        by_settings: defaultdict[ScoringParams, list[ScoredRun[Task]]] = defaultdict(list)
        for run in plan.scoring:
            assert isinstance(run.sequence.task.settings, ScoringParams)
            by_settings[run.sequence.task.settings].append(run)
        scored = [self._score(plan, hidden, *group) for group in by_settings.items()]
        handle = Handle(plan, self._draw(plan, hidden) if len(plan.drawing) else None, scored)
        if self._stream is not None:
            handle.track(self._stream)
        return handle

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def offload(self, *, save_weights: bool) -> None:
        self.synchronize()
        self.memory.offload(save_weights=save_weights)
        self._return_cached_blocks()

    def discard(self) -> None:
        self.synchronize()
        self.memory.discard()
        self._return_cached_blocks()

    def wake(self, tags: Collection[str]) -> None:
        self.memory.restore(tags)
        if KV_CACHE in tags:
            self._scratch.rotary_table.copy_(self._rotary_table)
        self.synchronize()

    def close(self) -> None:
        self.synchronize()
        self._graphs = None
        self.memory.close()
        self._return_cached_blocks()

    def _compile(self) -> None:
        """Rehearses steps of many sizes, so that their kernels compile together and in advance."""
        backend, limits = self._backend, self.limits
        assert backend.compile_only is not None
        prefills = [min(2**power, limits.step_tokens, limits.length) for power in range(9, 14)]
        with backend.compile_only():
            for inputs in (*rehearsals(limits), *(Inputs.idle([each]) for each in {*prefills})):
                zeros = np.zeros_like(inputs.spans.starts)
                hidden = self._stage(backend, inputs).forward()[: len(zeros)]
                self._sampler.sample(backend.logits(hidden, self._model.head), zeros, zeros)

    def _return_cached_blocks(self) -> None:
        """Torch keeps a step's freed tensors for this stream, where no other could use them."""
        if self._stream is not None:
            torch.cuda.empty_cache()

    def _stage(self, backend: Backend, inputs: Inputs) -> Staged:
        scratch = self._scratch
        tokens, rows, positions, slots = upload_into(scratch.step_inputs, inputs.columns)
        attend = backend.plan_attention(
            inputs.spans, self._model.heads, scratch.attention_workspace, self.limits.length
        )
        step = PagedStep(backend, self._caches, positions, slots, scratch.rotary_table, attend)

        def forward() -> Tensor:
            resolved = torch.where(tokens == LAST_DRAWN, self._sampler.last_tokens(rows), tokens)
            return self._model(resolved, step)

        return Staged(forward, attend.variant)

    def _draw(self, plan: Plan[Task], hidden: Tensor) -> Report:
        entries = plan.drawing
        if len(entries) < len(hidden):
            last = np.cumsum(plan.counts)[entries] - 1
            hidden = hidden.index_select(0, upload(last, self._device))
        logits = self._backend.logits(hidden, self._model.head)
        return self._sampler.sample(
            logits, plan.rows[entries], (plan.starts + plan.counts)[entries]
        )

    def _score(
        self, plan: Plan[Task], hidden: Tensor, settings: ScoringParams, runs: list[ScoredRun[Task]]
    ) -> ScoredGroup:
        ends = np.cumsum(plan.counts)
        places = [np.arange(-len(run.targets), 0) + ends[run.entry] for run in runs]
        targets = np.concatenate([run.targets for run in runs])
        pairs = upload(np.vstack((np.concatenate(places), targets), dtype=np.int32), self._device)

        def score(some: Tensor) -> Report:
            logits = self._backend.logits(hidden.index_select(0, some[0]), self._model.head)
            scale = logits.new_full((len(logits),), logit_scale(settings.temperature))
            top, entropy = settings.top_logprobs, settings.entropy
            return report(self._backend, logits, scale, some[1], top=top, entropy=entropy)

        parts = pairs.split(budget.scored_rows_at_once(self._device), dim=1)
        return ScoredGroup(runs, Report.joined([score(some) for some in parts]))


def _declare(config: Any, carver: Carver, options: Options) -> tuple[Decoder, Layout]:
    layout = Layout(lambda shape: carver.take(shape, options.dtype))
    return build_model(config, layout), layout
