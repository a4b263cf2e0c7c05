"""The device tensors that are not weights. All have fixed addresses, and none is worth saving."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollout.engine.execution.regions import Carver
from rollout.engine.models.layers import Decoder
from rollout.engine.scheduling.scheduler import Limits
from rollout.kernels.backend import Backend
from rollout.kernels.layout import PAGE, LayerCache
from rollout.kernels.transfer import upload

PAGES_COPIED_AT_ONCE = 16


@dataclass(frozen=True)
class Scratch:
    kv: Tensor  # [layers, (keys, values), pages, kv heads, PAGE, dim]
    rotary_table: Tensor
    sampler_state: Tensor
    step_inputs: Tensor
    attention_workspace: Tensor

    @classmethod
    def carve(cls, carver: Carver, model: Decoder, backend: Backend, limits: Limits) -> "Scratch":
        heads = model.heads
        kv_shape = (len(model.blocks), 2, limits.pages + 1, heads.kv, PAGE, heads.dim)
        workspace = backend.workspace_words(heads, limits.lines, limits.length)
        return cls(
            kv=carver.take(kv_shape, backend.kv_dtype or model.head.dtype),
            rotary_table=carver.take((limits.length, heads.dim), torch.float32),
            sampler_state=carver.take((limits.rows, 3), torch.int64),
            step_inputs=carver.take((4 * limits.step_tokens,), torch.int32),
            attention_workspace=carver.take((workspace,), torch.int32),
        )

    def layer_caches(self) -> list[LayerCache]:
        return [LayerCache(keys, values) for keys, values in self.kv]

    def copy_pages(self, copies: tuple[tuple[int, int], ...]) -> None:
        """Copies (from, to) in order, a few at a time to bound the temporary."""
        for pairs in upload(np.array(copies), self.kv.device).split(PAGES_COPIED_AT_ONCE):
            self.kv.index_copy_(2, pairs[:, 1], self.kv.index_select(2, pairs[:, 0]))
