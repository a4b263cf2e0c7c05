"""Rotary position embedding, with the write to the KV pool."""

import torch
from torch import Tensor

from rollout.kernels.cpu.norm import rms_norm
from rollout.kernels.layout import PAGE, HeadNorm, LayerCache


def rotate_and_store(
    qkv: Tensor,
    table: Tensor,
    positions: Tensor,
    slots: Tensor,
    cache: LayerCache,
    norm: HeadNorm | None,
) -> Tensor:
    """Rotates queries and keys, writes keys and values to their slots, and returns the queries.

    A row of `qkv` is the query, key and value heads end to end. A row of `table` is a position's
    cosines and then its sines. Slot `s` is place `s % PAGE` of page `s // PAGE`.
    """
    _, kv_heads, _, dim = cache.keys.shape
    heads = qkv.view(len(qkv), -1, dim)
    queries, keys, values = heads.tensor_split((-2 * kv_heads, -kv_heads), dim=1)
    if norm is not None:
        queries, keys = rms_norm(queries, norm.query, norm.eps), rms_norm(keys, norm.key, norm.eps)
    cos, sin = table[positions, None].chunk(2, -1)

    def rotate(x: Tensor) -> Tensor:
        low, high = x.float().chunk(2, -1)
        return torch.cat((low * cos - high * sin, high * cos + low * sin), -1).to(qkv.dtype)

    page, place = slots // PAGE, slots % PAGE
    cache.keys[page, :, place] = rotate(keys)
    cache.values[page, :, place] = values
    return rotate(queries)
