"""Owns the device: builds the models there, and gives their memory back and takes it again."""

from collections.abc import Collection
from typing import Any

import torch

from rollout.engine.execution import budget
from rollout.engine.execution.adapter_pool import AdapterPool
from rollout.engine.execution.backends import choose_backend
from rollout.engine.execution.memory import KV_CACHE, Memory
from rollout.engine.execution.regions import Carver
from rollout.engine.execution.scratch import Scratch
from rollout.engine.execution.stepper import Stepper
from rollout.engine.execution.stored import StoredModel, declare
from rollout.engine.options import Options
from rollout.errors import ModelError


class Runner:
    """Create and use it on one thread, whose current device and stream it sets.

    No update brings a draft model's weights. So they lie in the KV region, with all else that the
    engine restores by itself.
    """

    def __init__(self, config: Any, options: Options, draft: StoredModel | None = None) -> None:
        self._stored_draft = draft
        self._stream = None
        if options.device.type == "cuda":
            torch.cuda.set_device(options.device)
            self._stream = torch.cuda.Stream()
            torch.cuda.set_stream(self._stream)

        weights, rest = Carver(), Carver()
        self.outline = declare(config, weights, options.dtype)
        outlines = [self.outline[0]]
        if draft is not None:
            outlines.append(declare(draft.config, rest, options.dtype)[0])
        if options.max_adapters:
            AdapterPool(rest, *self.outline, options)
        models = [(each, choose_backend(each, options)) for each in outlines]
        self.limits = budget.choose_limits(models, weights.size + rest.size, options)
        kv_bytes = rest.size + budget.scratch_bytes(models, self.limits, options)
        try:
            self.memory = Memory(weights.size, kv_bytes, options.device)
        except (torch.OutOfMemoryError, OSError) as error:
            raise ModelError(
                f"{options.device} has no room for {weights.size / 2**30:.2f} GiB of weights and "
                f"{kv_bytes / 2**30:.2f} GiB of KV pool; lower memory or kv_tokens"
            ) from error

        self._steppers: list[Stepper] = []
        try:
            policy, self.layout = declare(config, Carver(self.memory.weights), options.dtype)
            rest, placed = Carver(self.memory.kv), [(policy, options.vocab_limit)]
            if draft is not None:  # It must propose no id that the policy lacks.
                model, _ = declare(draft.config, rest, options.dtype)
                placed.append((model, options.vocab_limit or policy.vocab_size))
            pool = AdapterPool(rest, *self.outline, options) if options.max_adapters else None
            for (model, limit), (_, backend) in zip(placed, models, strict=True):
                scratch = Scratch.carve(rest, model, backend, self.limits, fp8=options.fp8)
                own = pool if model is policy else None
                stepper = Stepper(model, backend, scratch, self.limits, limit, own, self._stream)
                self._steppers.append(stepper)
            self._restore()
            if self._stream is not None and options.cuda_graphs:
                for stepper in self._steppers:
                    stepper.capture_graphs()
                self._return_cached_blocks()
            self.synchronize()
        except BaseException:
            self.close()
            raise

    @property
    def policy(self) -> Stepper:
        return self._steppers[0]

    @property
    def draft(self) -> Stepper | None:
        return None if self._stored_draft is None else self._steppers[1]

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
            self._restore()
        self.synchronize()

    def close(self) -> None:
        self.synchronize()
        for stepper in self._steppers:
            stepper.drop_graphs()
        self.memory.close()
        self._return_cached_blocks()

    def _restore(self) -> None:
        if (draft := self._stored_draft) is not None:
            self.memory.kv.data[: len(draft.data)].copy_(draft.data)
        for stepper in self._steppers:
            stepper.restore()

    def _return_cached_blocks(self) -> None:
        """Torch keeps a step's freed tensors for this stream, where no other could use them."""
        if self._stream is not None:
            torch.cuda.empty_cache()
