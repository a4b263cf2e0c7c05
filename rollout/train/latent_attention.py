"""MLA over a prefix tree: the engine's absorbed form forward, and the expanded form backward.

The expanded form is ordinary attention, with a key and a value for each head. It takes fewer
operations, and only the forward pass has fixed bits.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.engine.models.layers import Decoder, LatentAttention
from rollout.engine.models.layers.rope import RoPE
from rollout.kernels.backend import Backend
from rollout.kernels.layout import PAGE, Heads, LayerCache, RopeStyle
from rollout.kernels.tree import PrefixTree
from rollout.train.attention import TreeAttention


@dataclass
class _Expanded:
    """An MLA layer, as `TreeAttention` takes one."""

    rope: RoPE
    rope_style: RopeStyle
    window: int | None = None

    def head_norm(self, *gains: Tensor) -> None:
        return None


class TreeLatentAttention:
    """Both methods take the tensors of the layer's `up` and `norm` last."""

    def __init__(
        self, tree: PrefixTree, model: Decoder, tables: Mapping[RoPE, Tensor], backend: Backend
    ) -> None:
        layer = next(each for each in model.attention_layers if isinstance(each, LatentAttention))
        self._backend, self._pages, heads = backend, tree.paging.pages, model.heads
        self._tables = tables
        self._dim = max(layer.plain_dim + heads.dim - heads.value_dim, layer.value_dim)
        expanded = Heads(heads.query, heads.query, self._dim)
        self._expanded = TreeAttention(tree, expanded, self._tables, backend, fp8_kv=False)
        self._attend = backend.plan_tree_attention(tree, heads, tables[layer.rope].device)

    def kernel(
        self, layer: LatentAttention, queries: Tensor, compressed: Tensor, up: Tensor, gain: Tensor
    ) -> Tensor:
        backend, heads, (weights, value_up) = self._backend, layer.heads, layer.absorbed(up, gain)
        kv_dtype = backend.kv_dtype(queries.dtype, fp8=False)
        pool = queries.new_zeros(self._pages, 1, PAGE, heads.dim, dtype=kv_dtype)
        cache, table = LayerCache(pool, pool), self._tables[layer.rope]

        def store(rows: Tensor | slice, positions: Tensor, slots: Tensor) -> Tensor:
            return backend.absorb_and_store(
                queries[rows], compressed[rows], table, positions, slots, cache, weights,
                layer.rope_style.interleaved,
            )  # fmt: skip

        absorbed = self._expanded.fill_pool(store)
        latents = absorbed.new_empty(len(absorbed), heads.query, heads.value_dim)
        self._attend(absorbed, cache, None, latents)
        return backend.head_linear(latents, value_up)

    def formula(
        self, layer: LatentAttention, queries: Tensor, compressed: Tensor, up: Tensor, gain: Tensor
    ) -> Tensor:
        """Each head has its rotated dimensions first, and is padded with zeros to one width."""
        heads, plain = layer.heads, layer.plain_dim
        assert heads.scaling is not None
        latents, turning = compressed.tensor_split([heads.value_dim], 1)
        expanded = F.linear(F.rms_norm(latents, gain.shape, gain, layer.norm.eps), up)
        keys, values = expanded.unflatten(1, (heads.query, -1)).tensor_split([plain], 2)
        keys = torch.cat((turning[:, None].expand(-1, heads.query, -1), keys), 2)
        queries = queries.roll(-plain, 2) * (heads.scaling * self._dim**0.5)
        padded = [F.pad(each, (0, self._dim - each.shape[2])) for each in (queries, keys, values)]
        out = self._expanded(
            _Expanded(layer.rope, layer.rope_style), torch.cat(padded, 1).flatten(1), None
        )
        return out[..., : layer.value_dim]
