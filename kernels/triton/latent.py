"""What multi-head latent attention (MLA) does before and after attention itself."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.layout import LatentWeights, LayerCache
from rollout.kernels.triton.gemm.matmul import add_product
from rollout.kernels.triton.launch import await_inputs, launch, prefetch
from rollout.kernels.triton.reductions import pairwise_sum
from rollout.kernels.triton.rope import rotate_heads

_COLUMNS, _STEP = tl.constexpr(64), tl.constexpr(64)


@triton.jit(do_not_specialize=["tokens"])
def _head_matmul(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, tokens: tl.tensor,
    X_TOKEN: tl.constexpr, X_HEAD: tl.constexpr, OUT_TOKEN: tl.constexpr, OUT_HEAD: tl.constexpr,
    WEIGHT_HEAD: tl.constexpr, WEIGHT_COLUMN: tl.constexpr, WEIGHT_DEPTH: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """A GEMM for each head, with no split-K. The first seven constants are strides. A head's
    weight is one run of memory, which the first tokens' programs prefetch between them."""
    line = tl.arange(0, triton.next_power_of_2(DEPTH))
    early = (tl.program_id(0) * DEPTH + line) * _COLUMNS
    is_early = (tl.program_id(2) == 0) & (line < DEPTH) & (early < WIDTH * DEPTH)
    prefetch(weight + tl.program_id(1) * WEIGHT_HEAD + early, is_early)
    await_inputs()
    SWAPPED: tl.constexpr = ROWS < 64 and x.dtype.element_ty != tl.float32
    column = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)
    head, token = tl.program_id(1), tl.program_id(2).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    x += token[:, None] * X_TOKEN + head * X_HEAD
    weight += head * WEIGHT_HEAD + column[:, None] * WEIGHT_COLUMN
    acc = tl.zeros((_COLUMNS, ROWS) if SWAPPED else (ROWS, _COLUMNS), tl.float32)
    for first in range(0, DEPTH, _STEP):
        at = (first + tl.arange(0, _STEP))[None, :]
        left = tl.load(x + at, (token < tokens)[:, None] & (at < DEPTH), 0.0)
        right = tl.load(weight + at * WEIGHT_DEPTH, (column < WIDTH)[:, None] & (at < DEPTH), 0.0)
        acc = add_product(acc, left, right, SWAPPED)
    out += token[:, None] * OUT_TOKEN + head * OUT_HEAD + column[None, :]
    tl.store(out, acc.T if SWAPPED else acc, (token < tokens)[:, None] & (column < WIDTH)[None, :])


@triton.jit(do_not_specialize_on_alignment=["positions", "slot_mapping"])
def _rotate_and_store_latent(
    queries: tl.tensor, compressed: tl.tensor, cos_sin: tl.tensor, positions: tl.tensor,
    slot_mapping: tl.tensor, absorbed: tl.tensor, pool: tl.tensor, gain: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, PLAIN: tl.constexpr, LATENT: tl.constexpr, ROTATED: tl.constexpr,
    QUERY_STRIDE: tl.constexpr, STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    DIM: tl.constexpr = LATENT + ROTATED
    token = tl.program_id(0).to(tl.int64)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * ROTATED
    if tl.program_id(1) == 0:
        rotate_heads(
            queries + token * QUERY_STRIDE + PLAIN, absorbed + token * (HEADS * DIM) + LATENT,
            None, angles, None, eps, 0, HEADS, DIM, ROTATED, ROTATED, INTERLEAVED, GAP=PLAIN,
        )  # fmt: skip
    else:
        source = compressed + token * STRIDE
        slot = pool + tl.load(slot_mapping + token).to(tl.int64) * DIM
        column = tl.arange(0, triton.next_power_of_2(LATENT))[None, :]
        latent = tl.load(source + column, column < LATENT, 0.0).to(tl.float32)
        inverse = tl.rsqrt(pairwise_sum(latent * latent) / LATENT + eps)[:, None]
        gains = tl.load(gain + column, column < LATENT).to(tl.float32)
        tl.store(slot + column, latent * inverse * gains, column < LATENT)
        rotate_heads(
            source + LATENT, slot + LATENT,
            None, angles, None, eps, 0, 1, DIM, ROTATED, ROTATED, INTERLEAVED,
        )  # fmt: skip


def head_linear(x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    (tokens, heads, depth), width = x.shape, weight.shape[1]
    out = x.new_empty(tokens, heads, width) if out is None else out
    rows = 16 if tokens <= 32 or x.itemsize == 4 else 64 if tokens <= 512 else 128
    launch(
        _head_matmul, (triton.cdiv(width, _COLUMNS.value), heads, triton.cdiv(tokens, rows)),
        x, weight, out, tokens, *x.stride()[:2], *out.stride()[:2], *weight.stride(),
        width, depth, rows, num_warps=4, num_stages=4,
    )  # fmt: skip
    return out


def absorb_and_store(
    queries: Tensor,
    compressed: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    slot_mapping: Tensor,
    cache: LayerCache,
    weights: LatentWeights,
    interleaved: bool,
) -> Tensor:
    (heads, plain, latent), (tokens, dim) = weights.key_up.shape, compressed.shape
    absorbed = queries.new_empty(tokens, heads, dim)
    head_linear(queries[..., :plain], weights.key_up.mT, absorbed[..., :latent])
    launch(
        _rotate_and_store_latent, (tokens, 2), queries, compressed, cos_sin, positions,
        slot_mapping, absorbed, cache.keys, weights.gain, weights.eps, heads, plain, latent,
        dim - latent, queries.stride(0), compressed.stride(0), interleaved, num_warps=4,
    )  # fmt: skip
    return absorbed
