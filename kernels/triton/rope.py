"""QK-norm, RoPE and the write to the KV pool by slot mapping: one kernel, and one for backward."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import layout
from rollout.kernels.layout import PLAIN_ROPE, HeadNorm, LayerCache, RopeStyle
from rollout.kernels.triton.launch import PAGE, await_inputs, launch
from rollout.kernels.triton.norm import load_gain
from rollout.kernels.triton.reductions import pairwise_sum

_HEADROOM, _LEAST_EXPONENT = (
    tl.constexpr(layout.FP8_HEADROOM),
    tl.constexpr(layout.FP8_LEAST_EXPONENT),
)


@triton.jit
def _store_scales(magnitudes: tl.tensor, scales: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """Stores each head's FP8 scale, and returns one over it."""
    head = tl.arange(0, magnitudes.shape[0])
    exponent = (tl.max(magnitudes, 1).to(tl.int32, bitcast=True) >> 23 & 255) - _HEADROOM
    exponent = tl.maximum(exponent, _LEAST_EXPONENT)
    tl.store(
        scales + head * (2 * PAGE), (exponent << 23).to(tl.float32, bitcast=True), head < HEADS
    )
    return (254 - exponent << 23).to(tl.float32, bitcast=True)[:, None]


@triton.jit
def _pairs(
    HEADS: tl.constexpr, DIM: tl.constexpr, ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tl.tuple:
    """The dimensions past the first `ROTATED` are paired too, and turn by an angle of 0."""
    HALF: tl.constexpr = DIM // 2
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    pair = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    live, turns = (head < HEADS) & (pair < HALF), pair < ROTATED // 2
    first, second = pair, HALF + pair
    if INTERLEAVED:
        first, second = 2 * pair, 2 * pair + 1
    elif ROTATED < DIM:
        first = tl.where(turns, pair, ROTATED // 2 + pair)
        second = tl.where(turns, ROTATED // 2 + pair, second)
    return head, pair, live, turns, first, second


@triton.jit
def _query_factor(position: tl.tensor, GROWTH: tl.constexpr, PERIOD: tl.constexpr) -> tl.tensor:
    return tl.log((tl.load(position) // PERIOD + 1).to(tl.float32)) * GROWTH + 1


@triton.jit
def rotate_heads(
    source: tl.tensor, target: tl.tensor, scales: tl.tensor,
    angles: tl.tensor, gain: tl.tensor, eps: tl.tensor,
    OFFSET: tl.constexpr, HEADS: tl.constexpr, TARGET_STRIDE: tl.constexpr, DIM: tl.constexpr,
    ROTATED: tl.constexpr, INTERLEAVED: tl.constexpr, growth: tl.tensor = None,
    GAP: tl.constexpr = 0,
) -> None:  # fmt: skip
    """`GAP` is the number of elements between one head of the source and the next."""
    HALF: tl.constexpr = DIM // 2
    head, pair, live, turns, first, second = _pairs(HEADS, DIM, ROTATED, INTERLEAVED)
    low = tl.load(source + head * (DIM + GAP) + first, live, 0.0).to(tl.float32)
    high = tl.load(source + head * (DIM + GAP) + second, live, 0.0).to(tl.float32)
    cos = tl.load(angles + pair, turns, 1.0)
    sin = tl.load(angles + ROTATED // 2 + pair, turns, 0.0)
    if gain is not None:
        inverse = tl.rsqrt(pairwise_sum(low * low + high * high) / DIM + eps)[:, None]
        low = low * inverse * load_gain(gain + first, pair < HALF, OFFSET)
        high = high * inverse * load_gain(gain + second, pair < HALF, OFFSET)
    low, high = low * cos - high * sin, high * cos + low * sin
    if growth is not None:
        low, high = low * growth, high * growth
    if scales is not None:
        factor = _store_scales(tl.maximum(tl.abs(low), tl.abs(high)), scales, HEADS)
        low, high = low * factor, high * factor
    tl.store(target + head * TARGET_STRIDE + first, low, live)
    tl.store(target + head * TARGET_STRIDE + second, high, live)


@triton.jit(do_not_specialize_on_alignment=["positions", "slot_mapping"])
def _rotate_and_store(
    qkv: tl.tensor, cos_sin: tl.tensor, positions: tl.tensor, slot_mapping: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, scales: tl.tensor,
    query_gain: tl.tensor, key_gain: tl.tensor, eps: tl.tensor,
    OFFSET: tl.constexpr, NORMS_VALUES: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    ROTATED: tl.constexpr, STRIDE: tl.constexpr,
    INTERLEAVED: tl.constexpr, GROWTH: tl.constexpr, PERIOD: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    source = qkv + token * STRIDE
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * ROTATED
    if tl.program_id(1) == 0:
        target = queries + token * (HEADS * DIM)
        rotate_heads(
            source, target, None, angles, query_gain, eps, OFFSET, HEADS, DIM, DIM, ROTATED,
            INTERLEAVED,
            _query_factor(positions + token, GROWTH, PERIOD) if GROWTH != 0 else None,
        )  # fmt: skip
    else:
        slot = tl.load(slot_mapping + token).to(tl.int64)
        at = (slot // PAGE * (KV_HEADS * PAGE) + slot % PAGE) * DIM
        head = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
        column = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
        live = (head < KV_HEADS) & (column < DIM)
        value = tl.load(source + (HEADS + KV_HEADS + head) * DIM + column, live)
        if NORMS_VALUES:
            wide = tl.where(live, value.to(tl.float32), 0.0)
            value = (wide * tl.rsqrt(pairwise_sum(wide * wide) / DIM + eps)[:, None]).to(
                value.dtype
            )
        own = source + HEADS * DIM
        if scales is not None:
            scales += slot // PAGE * (KV_HEADS * 2 * PAGE) + slot % PAGE
            value = tl.where(live, value.to(tl.float32), 0.0)
            value *= _store_scales(tl.abs(value), scales + PAGE, KV_HEADS)
        rotate_heads(
            own, keys + at, scales, angles, key_gain, eps,
            OFFSET, KV_HEADS, PAGE * DIM, DIM, ROTATED, INTERLEAVED,
        )  # fmt: skip
        tl.store(values + at + head * (PAGE * DIM) + column, value, live)


@triton.jit
def _rotate_back(
    source: tl.tensor, gradient: tl.tensor, target: tl.tensor, angles: tl.tensor,
    gain: tl.tensor, of_gain: tl.tensor, eps: tl.tensor,
    OFFSET: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, ROTATED: tl.constexpr,
    INTERLEAVED: tl.constexpr, growth: tl.tensor = None,
) -> None:  # fmt: skip
    """From the gradient of `rotate_heads`' result to that of its source, and of the gain."""
    head, pair, live, turns, first, second = _pairs(HEADS, DIM, ROTATED, INTERLEAVED)
    of_low = tl.load(gradient + head * DIM + first, live, 0.0).to(tl.float32)
    of_high = tl.load(gradient + head * DIM + second, live, 0.0).to(tl.float32)
    cos = tl.load(angles + pair, turns, 1.0)
    sin = tl.load(angles + ROTATED // 2 + pair, turns, 0.0)
    of_low, of_high = of_low * cos + of_high * sin, of_high * cos - of_low * sin
    if growth is not None:
        of_low, of_high = of_low * growth, of_high * growth
    if gain is not None:
        exists = pair < DIM // 2
        low = tl.load(source + head * DIM + first, live, 0.0).to(tl.float32)
        high = tl.load(source + head * DIM + second, live, 0.0).to(tl.float32)
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        low, high = low * inverse, high * inverse
        tl.store(of_gain + first, tl.sum(of_low * low, 0)[None, :], exists)
        tl.store(of_gain + second, tl.sum(of_high * high, 0)[None, :], exists)
        of_low *= load_gain(gain + first, exists, OFFSET)
        of_high *= load_gain(gain + second, exists, OFFSET)
        along = tl.sum(of_low * low + of_high * high, 1)[:, None] / DIM
        of_low, of_high = (of_low - low * along) * inverse, (of_high - high * along) * inverse
    tl.store(target + head * DIM + first, of_low, live)
    tl.store(target + head * DIM + second, of_high, live)


@triton.jit
def _norm_back(
    source: tl.tensor, gradient: tl.tensor, target: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """The same for a norm with no gain and no rotation."""
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    column = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    at, live = head * DIM + column, (head < HEADS) & (column < DIM)
    x = tl.load(source + at, live, 0.0).to(tl.float32)
    of_normed = tl.load(gradient + at, live, 0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
    along = tl.sum(of_normed * x, 1)[:, None] * inverse / DIM
    tl.store(target + at, (of_normed - x * inverse * along) * inverse, live)


@triton.jit
def _rotate_gradient(
    qkv: tl.tensor, cos_sin: tl.tensor, positions: tl.tensor,
    of_queries: tl.tensor, of_keys: tl.tensor, of_values: tl.tensor,
    of_qkv: tl.tensor, of_gains: tl.tensor,
    query_gain: tl.tensor, key_gain: tl.tensor, eps: tl.tensor,
    OFFSET: tl.constexpr, NORMS_VALUES: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    ROTATED: tl.constexpr, STRIDE: tl.constexpr,
    INTERLEAVED: tl.constexpr, GROWTH: tl.constexpr, PERIOD: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    QUERIES: tl.constexpr = HEADS * DIM
    KEYS: tl.constexpr = KV_HEADS * DIM
    token = tl.program_id(0).to(tl.int64)
    source, target = qkv + token * STRIDE, of_qkv + token * (QUERIES + 2 * KEYS)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * ROTATED
    of_gain = of_gains + (token * 2 + tl.program_id(1)) * DIM
    if tl.program_id(1) == 0:
        _rotate_back(
            source, of_queries + token * QUERIES, target, angles, query_gain, of_gain, eps,
            OFFSET, HEADS, DIM, ROTATED, INTERLEAVED,
            _query_factor(positions + token, GROWTH, PERIOD) if GROWTH != 0 else None,
        )  # fmt: skip
    else:
        _rotate_back(
            source + QUERIES, of_keys + token * KEYS, target + QUERIES, angles, key_gain, of_gain,
            eps, OFFSET, KV_HEADS, DIM, ROTATED, INTERLEAVED,
        )  # fmt: skip
        if NORMS_VALUES:
            _norm_back(
                source + (QUERIES + KEYS), of_values + token * KEYS, target + (QUERIES + KEYS),
                eps, KV_HEADS, DIM,
            )  # fmt: skip
        else:
            column = tl.arange(0, triton.next_power_of_2(KEYS))
            of_value = tl.load(of_values + token * KEYS + column, column < KEYS)
            tl.store(target + (QUERIES + KEYS) + column, of_value, column < KEYS)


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
    tokens, heads = len(qkv), qkv.shape[1] // dim - 2 * kv_heads
    queries = qkv.new_empty(tokens, heads, dim)
    gains = norm or (None, None, 0.0, 0.0, False)
    tensors = (qkv, cos_sin, positions, slot_mapping, queries, *cache)
    shape = heads, kv_heads, dim, cos_sin.shape[1], qkv.stride(0)
    launch(_rotate_and_store, (tokens, 2), *tensors, *gains, *shape, *style, num_warps=4)
    return queries


def rotate_gradient(
    qkv: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    norm: HeadNorm | None,
    gradients: Sequence[Tensor],
    style: RopeStyle = PLAIN_ROPE,
) -> list[Tensor]:
    (tokens, heads, dim), kv_heads = gradients[0].shape, gradients[1].shape[1]
    of_qkv, of_gains = qkv.new_empty(qkv.shape), qkv.new_empty(tokens, 2, dim, dtype=torch.float32)
    gains = norm or (None, None, 0.0, 0.0, False)
    tensors = (qkv, cos_sin, positions, *gradients, of_qkv, of_gains)
    shape = heads, kv_heads, dim, cos_sin.shape[1], qkv.stride(0)
    launch(_rotate_gradient, (tokens, 2), *tensors, *gains, *shape, *style, num_warps=4)
    return [of_qkv, *(of_gains.sum(0) if norm else ())]
