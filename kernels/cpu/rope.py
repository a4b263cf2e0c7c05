"""QK-norm, RoPE and the write to the KV pool by slot mapping."""

import torch
from torch import Tensor

from rollout.kernels.cpu.fp8 import through_fp8
from rollout.kernels.cpu.norm import rms_norm
from rollout.kernels.layout import PAGE, HeadNorm, LayerCache


def rotate_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    cache: LayerCache,
    norm: HeadNorm | None,
) -> Tensor:
    _, kv_heads, _, dim = cache.keys.shape
    heads = qkv.view(len(qkv), -1, dim)
    both, values = heads[:, :-kv_heads].float(), heads[:, -kv_heads:]
    if norm is not None:
        query_gains = norm.query.expand(both.shape[1] - kv_heads, dim)
        gains = torch.cat((query_gains, norm.key.expand(kv_heads, dim)))
        both = rms_norm(both, gains, norm.eps, norm.offset)
    cos, sin = cos_sin.index_select(0, positions)[:, None].chunk(2, -1)
    low, high, rest = both.tensor_split((cos.shape[-1], 2 * cos.shape[-1]), -1)
    both = torch.cat((low * cos - high * sin, high * cos + low * sin, rest), -1).to(qkv.dtype)
    keys = both[:, -kv_heads:]
    if cache.scales is not None:  # The pool stays float32, so the scales need not be kept.
        keys, values = through_fp8(keys), through_fp8(values)

    page, offset = slot_mapping // PAGE, slot_mapping % PAGE
    transposed_keys = cache.keys.view(-1, kv_heads, dim, PAGE)  # As attention reads them.
    transposed_keys[page, :, :, offset] = keys.float()
    cache.values[page, :, offset] = values.float()
    return both[:, :-kv_heads]
