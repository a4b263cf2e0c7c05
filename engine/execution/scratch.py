"""The device tensors that are not weights. All have fixed addresses, and sleep discards them."""

from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor

from rollout.engine.cache.states import LAG
from rollout.engine.execution.inputs import SHARED_COLUMNS
from rollout.engine.execution.regions import Carver
from rollout.engine.execution.state_pool import StatePool
from rollout.engine.models.layers import Decoder
from rollout.engine.scheduling.drafts import DEPTH
from rollout.engine.scheduling.scheduler import Limits
from rollout.kernels.backend import Backend
from rollout.kernels.cuda.copies import upload
from rollout.kernels.layout import PAGE, LayerCache
from rollout.kernels.recurrent import FOLD, RUN_WORDS, TOKEN_WORDS
from rollout.sampling.buffers import Buffers

PAGES_COPIED_AT_ONCE = 16


@dataclass(frozen=True)
class Scratch:
    kv: Tensor  # [layers of a cache group, (keys, values), pages, kv heads, PAGE, dim]
    kv_scales: Tensor  # [layers, pages, kv heads, (keys, values), PAGE], or without FP8 no layers
    routes: Tensor  # [pages, PAGE, moe_layers, experts per token]
    rope_tables: Tensor
    sampler: Buffers
    step_inputs: Tensor
    attention_workspace: Tensor
    states: StatePool
    run_table: Tensor
    staged_page: Tensor  # uint8: one on its way to or from the host tier, if there is one.
    places: dict[int, tuple[int, int]]  # Each attention layer's cache group and index in `kv`.

    @classmethod
    def carve(
        cls, carver: Carver, model: Decoder, backend: Backend, limits: Limits, *, fp8: bool
    ) -> "Scratch":
        heads, moe_layers = model.heads, model.moe_layers
        groups, places = len(limits.groups), limits.groups.places(len(model.attention_layers))
        layers = 1 + max(index for _, index in places)
        kv_shape = (layers, 2, limits.pages + 1, heads.kv, PAGE, heads.dim)
        scales_shape = (layers * fp8, limits.pages + 1, heads.kv, 2, PAGE)
        top_k = moe_layers[0].top_k if moe_layers else 0
        routes_shape = (limits.pages + 1, PAGE, len(moe_layers), top_k)
        needs_int16 = any(each.num_experts > 256 for each in moe_layers)
        workspace = backend.workspace_words(
            heads, limits.entries, limits.length, groups, limits.pages
        )
        recurrent = [each.heads for each in model.recurrent_layers]
        ring, run_words = FOLD + LAG + DEPTH * limits.speculates, RUN_WORDS + TOKEN_WORDS
        rope_shape = len(model.ropes), limits.length, 2 * len(model.ropes[0].frequencies)
        kv = carver.take(kv_shape, backend.kv_dtype(model.head.dtype, fp8=fp8))
        kv_scales = carver.take(scales_shape, model.head.dtype)
        routes = carver.take(routes_shape, torch.int16 if needs_int16 else torch.uint8)
        page_bytes = (kv.nbytes + kv_scales.nbytes + routes.nbytes) // (limits.pages + 1)
        return cls(
            kv=kv,
            kv_scales=kv_scales,
            routes=routes,
            rope_tables=carver.take(rope_shape, torch.float32),
            sampler=Buffers.carve(carver.take, limits.table_rows, limits.entries, model.vocab_size),
            step_inputs=carver.take(
                ((SHARED_COLUMNS + 2 * groups) * limits.step_tokens,), torch.int32
            ),
            attention_workspace=carver.take((workspace,), torch.int32),
            states=StatePool.carve(
                carver.take, recurrent, limits.state_slots * bool(recurrent), ring, model.head.dtype
            ),
            run_table=carver.take((run_words * limits.step_tokens * bool(recurrent),), torch.int32),
            staged_page=carver.take((page_bytes * bool(limits.host_blocks),), torch.uint8),
            places={
                each.index: at for each, at in zip(model.attention_layers, places, strict=True)
            },
        )

    @property
    def pool_bytes(self) -> int:
        return self.kv.nbytes + self.kv_scales.nbytes + self.routes.nbytes

    def pools_by_page(self) -> list[Tensor]:
        """All that a page holds, each as [pages, pieces, elements that lie together]."""
        pools = self.kv.flatten(0, 1), self.kv_scales, self.routes[None]
        return [pool.flatten(2).transpose(0, 1) for pool in pools if pool.numel()]

    def layer_caches(self) -> dict[int, tuple[int, LayerCache]]:
        """Each attention layer's cache group, and the tensors that its pages are in."""
        pools = zip_longest(self.kv, self.kv_scales)
        caches = [LayerCache(keys, values, scales) for (keys, values), scales in pools]
        return {layer: (group, caches[index]) for layer, (group, index) in self.places.items()}

    def copy_pages(self, copies: tuple[tuple[int, int], ...]) -> None:
        """Copies (from, to) in order, a few at a time to bound the temporary."""
        kv = self.kv.view(torch.uint8) if self.kv.itemsize == 1 else self.kv  # Few ops take FP8.
        for pairs in upload(np.array(copies), kv.device).split(PAGES_COPIED_AT_ONCE):
            for pool, pages in ((kv, 2), (self.kv_scales, 1), (self.routes, 0)):
                if pool.numel():
                    pool.index_copy_(pages, pairs[:, 1], pool.index_select(pages, pairs[:, 0]))
