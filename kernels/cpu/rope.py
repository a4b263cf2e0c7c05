"""QK-norm, RoPE and the write to the KV pool by slot mapping, and their backward pass."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollout.kernels.cpu.fp8 import through_fp8
from rollout.kernels.cpu.norm import rms_norm
from rollout.kernels.layout import PAGE, PLAIN_ROPE, HeadNorm, LayerCache, RopeStyle


def rotate_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    cache: LayerCache,
    norm: HeadNorm | None,
    style: RopeStyle = PLAIN_ROPE,
) -> Tensor:
    _, kv_heads, _, dim = cache.keys.shape
    heads = qkv.view(len(qkv), -1, dim)
    both = _queries_and_keys(heads, kv_heads, cos_sin, positions, norm, style).to(qkv.dtype)
    keys, values = both[:, -kv_heads:], _values(heads, kv_heads, norm).to(qkv.dtype)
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
    style: RopeStyle = PLAIN_ROPE,
) -> list[Tensor]:
    _, kv_heads, dim = gradients[1].shape
    inputs = [each.detach().float().requires_grad_() for each in (qkv, *(norm or ())[:2])]
    norm = norm and norm._replace(query=inputs[1], key=inputs[2])
    with torch.enable_grad():
        heads = inputs[0].view(len(qkv), -1, dim)
        both = _queries_and_keys(heads, kv_heads, cos_sin, positions, norm, style)
        results = torch.cat((both, _values(heads, kv_heads, norm)), 1)
    return list(torch.autograd.grad(results, inputs, torch.cat(list(gradients), 1)))


def rotated(heads: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Turns the first dimensions of float32 [tokens, heads, dim] by each token's angles."""
    (cos, sin), width = angles[:, None].chunk(2, -1), angles.shape[1]
    turning, rest = heads.tensor_split([width], -1)
    low, high = (turning[..., 0::2], turning[..., 1::2]) if interleaved else turning.chunk(2, -1)
    pairs = torch.stack((low * cos - high * sin, high * cos + low * sin), -1 if interleaved else -2)
    return torch.cat((pairs.flatten(-2), rest), -1)


def _values(heads: Tensor, kv_heads: int, norm: HeadNorm | None) -> Tensor:
    values = heads[:, -kv_heads:]
    return rms_norm(values, values.new_ones(1), norm.eps, 0.0) if norm and norm.values else values


def _queries_and_keys(
    heads: Tensor,
    kv_heads: int,
    cos_sin: Tensor,
    positions: Tensor,
    norm: HeadNorm | None,
    style: RopeStyle,
) -> Tensor:
    """The query heads and then the key heads, in float32."""
    both = heads[:, :-kv_heads].float()
    if norm is not None:
        query_gains = norm.query.expand(both.shape[1] - kv_heads, -1)
        gains = torch.cat((query_gains, norm.key.expand(kv_heads, -1)))
        both = rms_norm(both, gains, norm.eps, norm.offset)
    both = rotated(both, cos_sin.index_select(0, positions), style.interleaved)
    if style.growth:
        factors = (positions // style.period + 1).float().log() * style.growth + 1
        both[:, :-kv_heads] *= factors[:, None, None]
    return both
