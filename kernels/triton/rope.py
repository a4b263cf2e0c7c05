"""QK-norm, RoPE and the write to the KV pool by slot mapping, fused in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels import layout
from rollout.kernels.layout import HeadNorm, LayerCache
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
def _rotate(
    source: tl.tensor, target: tl.tensor, scales: tl.tensor,
    angles: tl.tensor, gain: tl.tensor, eps: tl.tensor,
    OFFSET: tl.constexpr, HEADS: tl.constexpr, TARGET_STRIDE: tl.constexpr, DIM: tl.constexpr,
    ROTATED: tl.constexpr,
) -> None:  # fmt: skip
    """The dimensions past the first `ROTATED` are paired too, and turn by an angle of 0."""
    HALF: tl.constexpr = DIM // 2
    head = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    pair = tl.arange(0, triton.next_power_of_2(HALF))[None, :]
    live, turns = (head < HEADS) & (pair < HALF), pair < ROTATED // 2
    first, second = pair, HALF + pair
    if ROTATED < DIM:
        first = tl.where(turns, pair, ROTATED // 2 + pair)
        second = tl.where(turns, ROTATED // 2 + pair, second)
    low = tl.load(source + head * DIM + first, live, 0.0).to(tl.float32)
    high = tl.load(source + head * DIM + second, live, 0.0).to(tl.float32)
    cos = tl.load(angles + pair, turns, 1.0)
    sin = tl.load(angles + ROTATED // 2 + pair, turns, 0.0)
    if gain is not None:
        inverse = tl.rsqrt(pairwise_sum(low * low + high * high) / DIM + eps)[:, None]
        low = low * inverse * load_gain(gain + first, pair < HALF, OFFSET)
        high = high * inverse * load_gain(gain + second, pair < HALF, OFFSET)
    low, high = low * cos - high * sin, high * cos + low * sin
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
    OFFSET: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    ROTATED: tl.constexpr, STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    source = qkv + token * STRIDE
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * ROTATED
    if tl.program_id(1) == 0:
        target = queries + token * (HEADS * DIM)
        _rotate(source, target, None, angles, query_gain, eps, OFFSET, HEADS, DIM, DIM, ROTATED)
    else:
        slot = tl.load(slot_mapping + token).to(tl.int64)
        at = (slot // PAGE * (KV_HEADS * PAGE) + slot % PAGE) * DIM
        head = tl.arange(0, triton.next_power_of_2(KV_HEADS))[:, None]
        column = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
        live = (head < KV_HEADS) & (column < DIM)
        value = tl.load(source + (HEADS + KV_HEADS + head) * DIM + column, live)
        own = source + HEADS * DIM
        if scales is not None:
            scales += slot // PAGE * (KV_HEADS * 2 * PAGE) + slot % PAGE
            value = tl.where(live, value.to(tl.float32), 0.0)
            value *= _store_scales(tl.abs(value), scales + PAGE, KV_HEADS)
        _rotate(
            own, keys + at, scales, angles, key_gain, eps,
            OFFSET, KV_HEADS, PAGE * DIM, DIM, ROTATED,
        )  # fmt: skip
        tl.store(values + at + head * (PAGE * DIM) + column, value, live)


def rotate_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    cache: LayerCache,
    norm: HeadNorm | None,
) -> Tensor:
    _, kv_heads, _, dim = cache.keys.shape
    tokens, heads = len(qkv), qkv.shape[1] // dim - 2 * kv_heads
    queries = qkv.new_empty(tokens, heads, dim)
    gains = norm or (None, None, 0.0, 0.0)
    tensors = (qkv, cos_sin, positions, slot_mapping, queries, *cache)
    shape = heads, kv_heads, dim, cos_sin.shape[1], qkv.stride(0)
    launch(_rotate_and_store, (tokens, 2), *tensors, *gains, *shape, num_warps=4)
    return queries
