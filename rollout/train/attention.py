"""Attention over packed sequences: the engine's kernels forward, and torch's backward."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.models.layers import Attention, Decoder
from rollout.kernels.backend import Backend
from rollout.kernels.cpu.fp8 import through_fp8
from rollout.kernels.cuda.copies import upload
from rollout.kernels.layout import PAGE, LayerCache, Spans, unroll


class PackedAttention:
    """Planned once for some sequences that lie end to end, and used by every layer."""

    def __init__(
        self,
        lengths: NDArray[np.int64],
        model: Decoder,
        rope_tables: Tensor,
        backend: Backend,
        *,
        fp8: bool,
    ) -> None:
        self._backend, self._heads = backend, model.heads
        self._tables = dict(zip(model.ropes, rope_tables, strict=True))
        self._lengths, self._fp8 = lengths.tolist(), fp8
        device, tiles = rope_tables.device, -(-lengths // PAGE)
        block_table = ((np.cumsum(tiles) - tiles)[:, None] + np.arange(tiles.max())).astype(
            np.int32
        )
        sequence, positions = unroll(lengths)
        self._pages = int(tiles.sum())
        self._positions = upload(positions.astype(np.int32), device)
        self._slot_mapping = upload(
            (block_table[sequence, 0] * PAGE + positions).astype(np.int32), device
        )
        self._offsets = upload(np.append(0, np.cumsum(lengths)).astype(np.int32), device)

        spans = Spans(np.zeros_like(lengths), lengths, block_table[None])
        words = backend.workspace_words(model.heads, spans.leading_singles, 1, 1, self._pages)
        workspace = torch.empty(words, dtype=torch.int32, device=device)
        self._attend = backend.plan_attention(spans, model.heads, workspace, 1)

    def kernel(self, layer: Attention, qkv: Tensor, *gains: Tensor) -> Tensor:
        """Goes through a KV pool that lasts for this call. `gains` are those of `qk_norms`."""
        shape = (2, self._pages, self._heads.kv, PAGE, self._heads.dim)
        keys, values = qkv.new_empty(shape, dtype=self._backend.kv_dtype(qkv.dtype, fp8=self._fp8))
        scales = qkv.new_empty(self._pages, self._heads.kv, 2, PAGE) if self._fp8 else None
        cache = LayerCache(keys, values, scales)
        norm = layer.head_norm(*gains)
        queries = self._backend.rotate_and_store(
            qkv, self._tables[layer.rope], self._positions, self._slot_mapping, cache, norm
        )
        out = queries.new_empty(queries.shape)
        self._attend(queries, cache, layer.window, out)
        return out

    def formula(self, layer: Attention, qkv: Tensor, *gains: Tensor) -> Tensor:
        heads, window, table = self._heads, layer.window, self._tables[layer.rope]
        counts = [heads.query, heads.kv, heads.kv]
        queries, keys, values = qkv.view(len(qkv), -1, heads.dim).split(counts, 1)
        if norm := layer.head_norm(*gains):
            queries = F.rms_norm(queries, [heads.dim], norm.query + norm.offset, norm.eps)
            keys = F.rms_norm(keys, [heads.dim], norm.key + norm.offset, norm.eps)
        cos, sin = table[self._positions, None].to(qkv.dtype).chunk(2, -1)
        queries, keys = _rotated(queries, cos, sin), _rotated(keys, cos, sin)
        if self._fp8:
            keys, values = (
                x + (through_fp8(x.detach()).to(x.dtype) - x.detach()) for x in (keys, values)
            )
        if qkv.is_cuda and qkv.dtype != torch.float32:
            return self._flash(queries, keys, values, window)
        split = (each.split(self._lengths) for each in (queries, keys, values))
        return torch.cat([_one_sequence(q, k, v, window) for q, k, v in zip(*split, strict=True)])

    def _flash(self, queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
        """Varlen FlashAttention. Unlike torch's public functions it takes lengths and a window."""
        longest = max(self._lengths)
        out: Tensor = torch.ops.aten._flash_attention_forward(
            queries, keys, values, self._offsets, self._offsets, longest, longest,
            dropout_p=0.0, is_causal=True, return_debug_mask=False,
            window_size_left=window and window - 1, window_size_right=window and 0,
        )[0]  # fmt: skip
        return out


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    turning = x[..., : 2 * half]
    turned = torch.addcmul(
        turning * torch.cat((cos, cos), -1), turning.roll(half, -1), torch.cat((-sin, sin), -1)
    )
    return turned if turned.shape == x.shape else torch.cat((turned, x[..., 2 * half :]), -1)


def _one_sequence(queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
    length, visible = len(queries), None
    if window is not None and window < length:
        visible = queries.new_ones(length, length, dtype=torch.bool).tril().triu(1 - window)
    queries, keys, values = (each.transpose(0, 1)[None] for each in (queries, keys, values))
    out = F.scaled_dot_product_attention(
        queries, keys, values, visible, is_causal=visible is None, enable_gqa=True
    )
    return out[0].transpose(0, 1)
