"""QK-norm, RoPE and the write to the KV pool by slot mapping, and their backward pass."""

from collections.abc import Sequence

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
    both = _rotated(heads, kv_heads, cos_sin.index_select(0, positions), norm).to(qkv.dtype)
    keys, values = both[:, -kv_heads:], heads[:, -kv_heads:]
    if cache.scales is not None:  # The pool stays float32, so the scales need not be kept.
        keys, values = through_fp8(keys), through_fp8(values)

    page, offset = slot_mapping // PAGE, slot_mapping % PAGE
    transposed_keys = cache.keys.view(-1, kv_heads, dim, PAGE)  # As attention reads them.
    transposed_keys[page, :, :, offset] = keys.float()
    cache.values[page, :, offset] = values.float()
    return both[:, :-kv_heads]


def rotate_gradient(
    qkv: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    norm: HeadNorm | None,
    gradients: Sequence[Tensor],
) -> list[Tensor]:
    (_, kv_heads, dim), angles = gradients[1].shape, cos_sin.index_select(0, positions)
    inputs = [each.detach().float().requires_grad_() for each in (qkv, *(norm or ())[:2])]
    norm = norm and norm._replace(query=inputs[1], key=inputs[2])
    with torch.enable_grad():
        heads = inputs[0].view(len(qkv), -1, dim)
        results = torch.cat((_rotated(heads, kv_heads, angles, norm), heads[:, -kv_heads:]), 1)
    return list(torch.autograd.grad(results, inputs, torch.cat(list(gradients), 1)))


def _rotated(heads: Tensor, kv_heads: int, angles: Tensor, norm: HeadNorm | None) -> Tensor:
    """The query heads and then the key heads, in float32."""
    both = heads[:, :-kv_heads].float()
    if norm is not None:
        query_gains = norm.query.expand(both.shape[1] - kv_heads, -1)
        gains = torch.cat((query_gains, norm.key.expand(kv_heads, -1)))
        both = rms_norm(both, gains, norm.eps, norm.offset)
    cos, sin = angles[:, None].chunk(2, -1)
    low, high, rest = both.tensor_split((cos.shape[-1], 2 * cos.shape[-1]), -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), -1)
