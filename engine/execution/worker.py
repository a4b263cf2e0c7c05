"""Owns the device: builds the models there, and frees their memory for sleep and restores it."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from rollout.engine.adapters import Joined
from rollout.engine.execution import budget
from rollout.engine.execution.backends import check_model, choose_backend
from rollout.engine.execution.head_runner import HeadRunner
from rollout.engine.execution.host_pool import HostPool
from rollout.engine.execution.lora_pool import LoraPool
from rollout.engine.execution.memory import KV_CACHE, Memory
from rollout.engine.execution.model_runner import ModelRunner
from rollout.engine.execution.regions import Carver
from rollout.engine.execution.scratch import HeadScratch, Scratch
from rollout.engine.execution.stored import StoredModel
from rollout.engine.models.heads import Head
from rollout.engine.models.layers import Decoder
from rollout.engine.options import Options
from rollout.engine.parallel.group import TPGroup
from rollout.engine.parallel.shard import build_shard, check_cpu_products
from rollout.engine.parallel.sharded_store import ShardedStore
from rollout.engine.scheduling.scheduler import Limits
from rollout.errors import ModelError
from rollout.weights.store import WeightStore


class Worker:
    """Create and use it on one thread, whose current device and stream it sets.

    No update brings a drafter's weights. So they lie in the KV region, with all else that the
    engine restores by itself. Under tensor parallelism every rank has a worker, and rank 0's has
    the others repeat its calls. A draft model or head is rank 0's alone.
    """

    def __init__(
        self, config: Any, options: Options, draft: StoredModel | None, tp_group: TPGroup
    ) -> None:
        self._stored_draft, self.tp_group = draft, tp_group
        self._stream = None
        if options.device.type == "cuda":
            torch.cuda.set_device(options.device)
            self._stream = torch.cuda.Stream()
            torch.cuda.set_stream(self._stream)

        weights, rest = Carver(), Carver()
        self.model = build_shard(
            config, options.dtype, tp_group.size, fp8_weights=options.fp8_weights
        )
        if tp_group.size > 1 and options.device.type == "cpu":
            check_cpu_products(self.model, tp_group.rank, tp_group.size)
        self._carve(weights, rest, options)
        models = budget.Models(
            self.model, draft.model if draft else None, choose_backend(self.model, options)
        )
        if draft is not None:
            check_model(draft.model, options.device, options.dtype, fp8_kv=options.fp8_kv)
        self.limits = tp_group.decided(
            Limits,
            partial(budget.choose_limits, models, weights.size + rest.size, options, tp_group.size),
        )
        is_budgeted = self._stream is not None and options.kv_tokens is None
        self._step_bytes = budget.step_bytes(models, self.limits, options) if is_budgeted else 0
        kv_bytes = rest.size + budget.scratch_bytes(models, self.limits, options)
        try:
            self.memory = Memory(weights.size, kv_bytes, options.device)
        except (torch.OutOfMemoryError, OSError) as error:
            raise ModelError(
                f"{options.device} has no room for {weights.size / 2**30:.2f} GiB of weights and "
                f"{kv_bytes / 2**30:.2f} GiB of KV pool; lower memory, kv_tokens or max_running"
            ) from error

        self._runners: list[ModelRunner] = []
        self.host_pool: HostPool | None = None
        try:
            with tp_group.guarded():
                self._place(models, options)
                self._restore()
                if self._stream is not None and options.cuda_graphs:
                    for runner in self._runners:
                        runner.capture_graphs()
                    self._return_cached_blocks()
                self._cache_step_block()
                self.synchronize()
                tp_group.all_agree(True)  # Waits for the others.
        except BaseException:
            self.close()
            raise

    @property
    def policy(self) -> ModelRunner:
        return self._runners[0]

    @property
    def draft(self) -> ModelRunner | None:
        return self._runners[1] if len(self._runners) > 1 else None

    def synchronize(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
        if self.host_pool is not None:
            self.host_pool.synchronize()

    def offload(self, save_weights: bool) -> None:
        with self.tp_group.collective_rpc("offload", save_weights=save_weights):
            self.synchronize()
            self.memory.offload(save_weights=save_weights)
            self._return_cached_blocks()

    def discard(self) -> None:
        with self.tp_group.collective_rpc("discard"):
            self.synchronize()
            self.memory.discard()
            self._return_cached_blocks()

    def wake(self, tags: Collection[str]) -> bool:
        """Returns False, and wakes nothing, if any rank has too little free memory."""
        with self.tp_group.collective_rpc("wake", tags=list(tags)):
            try:
                self.memory.restore(tags)
                if KV_CACHE in tags:
                    self._restore()
                fits = True
            except torch.OutOfMemoryError:
                fits = False
            self.synchronize()
            if not (fits := self.tp_group.all_agree(fits)):
                self.memory.release(tags)
            elif KV_CACHE in tags:
                self._cache_step_block()
        return fits

    def store_adapter(self, slot: int, joined: Joined | None, is_awake: bool) -> None:
        assert self.policy.adapters is not None
        with self.tp_group.collective_rpc(
            "store_adapter", slot=slot, joined=joined, is_awake=is_awake
        ):
            self.policy.adapters.store(slot, joined, is_awake=is_awake)

    def store_draft(self, draft: StoredModel, is_awake: bool) -> None:
        self._stored_draft = draft
        if is_awake:
            self.memory.kv.data[: len(draft.data)].copy_(draft.data)
        self.note_new_weights()

    def note_new_weights(self) -> None:
        if self.policy.head is not None:
            self.policy.head.weights_changed = True

    def close(self) -> None:
        """After a device error every CUDA call raises, and only the process's end frees memory."""
        with suppress(RuntimeError):
            self.synchronize()
        for runner in self._runners:
            runner.drop_graphs()
        self.tp_group.close()
        with suppress(RuntimeError):
            self.memory.close()
            self._return_cached_blocks()

    def _carve(
        self, weights: Carver, rest: Carver, options: Options
    ) -> tuple[list[WeightStore], LoraPool | None]:
        """This rank's weights of the policy, those of any draft model, and the adapter slots."""
        policy, tp_group = (self.model.specs, weights.take), self.tp_group
        stores = [ShardedStore(*policy, tp_group) if tp_group.size > 1 else WeightStore(*policy)]
        if self._stored_draft is not None:
            stores.append(WeightStore(self._stored_draft.model.specs, rest.take))
        return stores, LoraPool(
            rest, self.model, options, tp_group
        ) if options.max_adapters else None

    def _place(self, models: budget.Models, options: Options) -> None:
        rest = Carver(self.memory.kv)
        stores, pool = self._carve(Carver(self.memory.weights), rest, options)
        self.store = stores[0]
        (model, draft, backend), limits = models, self.limits
        scratch = Scratch.carve(rest, model, backend, limits, fp8_kv=options.fp8_kv)
        head, paged = None, [scratch.pool]
        if isinstance(draft, Head):
            own = HeadScratch.carve(rest, draft, backend, limits, fp8_kv=options.fp8_kv)
            tables = self.store[model.embedding], self.store[model.head]
            head, paged = (
                HeadRunner(draft, stores[1], backend, own, limits, tables),
                [*paged, own.pool],
            )
        if limits.host_blocks:
            memory = self.memory.on_host(
                limits.host_blocks * sum(each.page_bytes for each in paged)
            )
            self.host_pool = HostPool(memory, paged, scratch.states, self.tp_group)
        parts = model, self.store, backend, scratch, limits, options.vocab_limit
        self._runners.append(ModelRunner(*parts, pool, self._stream, self.tp_group, head))
        if isinstance(draft, Decoder):
            backend = choose_backend(draft, options)
            scratch = Scratch.carve(rest, draft, backend, limits, fp8_kv=options.fp8_kv)
            limit = options.vocab_limit or model.vocab_size  # It may propose no other id.
            parts = draft, stores[1], backend, scratch, limits, limit
            self._runners.append(ModelRunner(*parts, None, self._stream, TPGroup()))

    def _restore(self) -> None:
        if (draft := self._stored_draft) is not None:
            self.memory.kv.data[: len(draft.data)].copy_(draft.data)
        for runner in self._runners:
            runner.restore()

    def _cache_step_block(self) -> None:
        """Gives torch's caching allocator one block to split for every step's tensors. Otherwise it
        would keep a block for each size that it has met, which together overrun the budget."""
        with suppress(torch.OutOfMemoryError):  # Small steps may still fit.
            self.memory.kv.data.new_empty(self._step_bytes)

    def _return_cached_blocks(self) -> None:
        """Torch keeps a step's freed tensors for this stream, where no other could use them."""
        if self._stream is not None:
            torch.cuda.empty_cache()
