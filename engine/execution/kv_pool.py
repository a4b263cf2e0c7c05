"""One model's KV pool on the device: all that is kept by page."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollout.engine.execution.regions import Carver
from rollout.engine.models.layers.decoder import Stack
from rollout.engine.scheduling.plan import Copies
from rollout.engine.scheduling.scheduler import Limits
from rollout.kernels.backend import Backend
from rollout.kernels.cuda.copies import upload
from rollout.kernels.layout import PAGE, Heads, LayerCache

PAGES_COPIED_AT_ONCE = 16


@dataclass(frozen=True)
class KVPool:
    # [layers of a cache group, (keys, values), pages, kv heads, PAGE, dim]. MLA has keys only.
    kv: Tensor
    kv_scales: Tensor  # [layers, pages, kv heads, (keys, values), PAGE], or without FP8 no layers
    routes: Tensor  # [pages, PAGE, moe_layers, experts per token]
    page_bytes: int
    staged_page: Tensor  # uint8: one on its way to or from the host tier, if there is one.
    places: dict[int, tuple[int, int, Heads]]  # By attention layer: cache group, index in `kv`.

    @classmethod
    def carve(
        cls, carver: Carver, model: Stack, backend: Backend, limits: Limits, *, fp8_kv: bool
    ) -> "KVPool":
        heads, moe_layers, pages = model.heads, model.moe_layers, limits.pages + 1
        places = limits.groups.places(len(model.attention_layers))
        layers = 1 + max(index for _, index in places)
        kv_dtype = backend.kv_dtype(model.dtype, fp8=fp8_kv)
        kv = carver.take(
            (layers, 1 if heads.latent else 2, pages, heads.kv, PAGE, heads.dim), kv_dtype
        )
        kv_scales = carver.take((layers * fp8_kv, pages, heads.kv, 2, PAGE), model.dtype)
        routes = carver.take(
            (pages, PAGE, len(moe_layers), moe_layers[0].top_k if moe_layers else 0),
            torch.int16 if any(each.num_experts > 256 for each in moe_layers) else torch.uint8,
        )
        page_bytes = (kv.nbytes + kv_scales.nbytes + routes.nbytes) // pages
        staged_page = carver.take((page_bytes * bool(limits.host_blocks),), torch.uint8)
        pairs = zip(model.attention_layers, places, strict=True)
        by_layer = {each.index: (*at, each.heads) for each, at in pairs}
        return cls(kv, kv_scales, routes, page_bytes, staged_page, by_layer)

    def layer_caches(self) -> dict[int, tuple[int, LayerCache]]:
        """Each attention layer's cache group, and the tensors that its pages are in."""
        caches = {}
        for layer, (group, index, heads) in self.places.items():
            kv = self.kv[index].flatten(1).unflatten(1, (-1, heads.kv, PAGE, heads.dim))
            scales = self.kv_scales[index] if len(self.kv_scales) else None
            caches[layer] = group, LayerCache(kv[0], kv[-1], scales)
        return caches

    def copy(self, copies: Copies) -> None:
        """Copies pages in order, a few at a time to bound the temporary."""
        if not copies:
            return
        kv = self.kv.view(torch.uint8) if self.kv.itemsize == 1 else self.kv  # Few ops take FP8.
        for pairs in upload(np.array(copies), kv.device).split(PAGES_COPIED_AT_ONCE):
            for pool, pages in ((kv, 2), (self.kv_scales, 1), (self.routes, 0)):
                if pool.numel():
                    pool.index_copy_(pages, pairs[:, 1], pool.index_select(pages, pairs[:, 0]))

    def staging_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor as int64 [pages, pieces, words], with its part of `staged_page`."""
        pools = self.kv.flatten(0, 1), self.kv_scales, self.routes[None]
        by_page = [p.flatten(2).view(torch.int64).transpose(0, 1) for p in pools if p.numel()]
        parts = self.staged_page.view(torch.int64).split([each[0].numel() for each in by_page])
        return [(a, part.view(a.shape[1:])) for a, part in zip(by_page, parts, strict=True)]
