"""Attention over a prefix tree, through a KV pool that lasts for one layer."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from rollout.engine.models.layers.rope import RoPE
from rollout.kernels.backend import Backend
from rollout.kernels.cuda.copies import upload
from rollout.kernels.layout import PAGE, HeadNorm, Heads, LayerCache, RopeStyle
from rollout.kernels.tree import PrefixTree


class AttentionLayer(Protocol):
    rope: RoPE
    rope_style: RopeStyle
    window: int | None

    def head_norm(self, *gains: Tensor) -> HeadNorm | None: ...


class TreeAttention:
    """Planned once for a batch, and used by every layer. `gains` are those of its `qk_norms`."""

    def __init__(
        self,
        tree: PrefixTree,
        heads: Heads,
        tables: Mapping[RoPE, Tensor],
        backend: Backend,
        *,
        fp8_kv: bool,
    ) -> None:
        self._backend, self._heads, self._fp8_kv = backend, heads, fp8_kv
        self._tables, paging, device = tables, tree.paging, next(iter(tables.values())).device
        self._pages = paging.pages
        self._positions, self._slot_mapping, self._copied_rows, self._copied_slots = (
            upload(each.astype(np.int32), device)
            for each in (
                tree.positions,
                paging.slot_mapping,
                paging.copied_rows,
                paging.copied_slots,
            )
        )
        self._attend = backend.plan_tree_attention(tree, heads, device)

    def __call__(
        self, layer: AttentionLayer, qkv: Tensor, sinks: Tensor | None, *gains: Tensor
    ) -> Tensor:
        apply: Any = _Attend.apply
        out: Tensor = apply(self, layer, qkv, sinks, *gains)
        return out

    def fill_pool(self, store: Callable[[Tensor | slice, Tensor, Tensor], Tensor]) -> Tensor:
        """`store` puts some rows, at their positions, in some slots, and returns their queries."""
        if len(rows := self._copied_rows):
            store(rows, self._positions[rows], self._copied_slots)
        return store(slice(None), self._positions, self._slot_mapping)

    def forward(
        self, layer: AttentionLayer, qkv: Tensor, sinks: Tensor | None, *gains: Tensor
    ) -> tuple[Tensor, Tensor]:
        store, table = self._backend.rotate_and_store, self._tables[layer.rope]
        cache, norm = self._cache(qkv, self._pages), layer.head_norm(*gains)
        queries = self.fill_pool(
            lambda rows, at, slots: store(
                qkv[rows], table, at, slots, cache, norm, layer.rope_style
            )
        )
        out = queries.new_empty(queries.shape)
        return out, self._attend(queries, cache, layer.window, out, sinks)

    def backward(
        self,
        layer: AttentionLayer,
        of_out: Tensor,
        out: Tensor,
        lse: Tensor,
        qkv: Tensor,
        sinks: Tensor | None,
        *gains: Tensor,
    ) -> list[Tensor | None]:
        backend, table, norm = self._backend, self._tables[layer.rope], layer.head_norm(*gains)
        cache, style = self._cache(qkv, -(-len(qkv) // PAGE)), layer.rope_style
        slots = torch.arange(len(qkv), dtype=torch.int32, device=qkv.device)
        queries = backend.rotate_and_store(qkv, table, self._positions, slots, cache, norm, style)
        gradients = self._attend.gradients(queries, cache, layer.window, out, lse, of_out, sinks)
        of_sinks = None if sinks is None else gradients.pop()
        of_qkv, *of_gains = backend.rotate_gradient(
            qkv, table, self._positions, norm, gradients, style
        )
        return [of_qkv, of_sinks, *of_gains]

    def _cache(self, like: Tensor, pages: int) -> LayerCache:
        shape = (2, pages, self._heads.kv, PAGE, self._heads.dim)
        keys, values = like.new_zeros(
            shape, dtype=self._backend.kv_dtype(like.dtype, fp8=self._fp8_kv)
        )
        scales = like.new_zeros(pages, self._heads.kv, 2, PAGE) if self._fp8_kv else None
        return LayerCache(keys, values, scales)


class _Attend(Function):
    @staticmethod
    def forward(
        ctx: Any, attention: TreeAttention, layer: AttentionLayer, *inputs: Tensor
    ) -> Tensor:
        ctx.attention, ctx.layer = attention, layer
        out, lse = attention.forward(layer, *inputs)
        ctx.save_for_backward(out, lse, *inputs)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_out: Tensor) -> Any:
        with torch.autocast(of_out.device.type, enabled=False):
            found = ctx.attention.backward(ctx.layer, of_out.contiguous(), *ctx.saved_tensors)
        return None, None, *found
