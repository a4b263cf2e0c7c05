"""Log-softmax at chosen ids, and entropy.

Each tile of the vocabulary is reduced against its own maximum, and the tiles against the row's.
Both sums are taken in integers, so they do not depend on how threads divide the work.
"""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.triton.launch import UNIT_MASS, await_inputs, launch

_TILE = tl.constexpr(4096)


@triton.jit
def exact_sum(terms: tl.tensor) -> tl.tensor:
    total = tl.sum((terms * UNIT_MASS).to(tl.int64)).to(tl.float32) * (1 / UNIT_MASS)
    return tl.where(tl.max((terms != terms).to(tl.int32)) > 0, float("nan"), total)


@triton.jit
def _scaled(logits: tl.tensor, scale: tl.tensor, cutoff: tl.tensor, row: tl.tensor) -> tl.tensor:
    scaled = logits * tl.load(scale + row)
    if cutoff is not None:
        scaled = tl.where(logits < tl.load(cutoff + row), float("-inf"), scaled)
    return scaled


@triton.jit(do_not_specialize_on_alignment=["scale", "cutoff"])
def _tile_sums(
    logits: tl.tensor, scale: tl.tensor, cutoff: tl.tensor, sums: tl.tensor,
    VOCAB: tl.constexpr, ENTROPY: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids = tile * _TILE + tl.arange(0, _TILE)
    tile_logits = tl.load(logits + row * VOCAB + ids, ids < VOCAB, float("-inf"))
    scaled = _scaled(tile_logits, scale, cutoff, row)
    tile_max = tl.max(scaled)
    shifted = scaled - tl.where(tile_max == float("-inf"), 0.0, tile_max)
    mass = tl.exp(shifted)
    at = sums + (row * tl.num_programs(1) + tile) * 3
    tl.store(at, tile_max)
    tl.store(at + 1, exact_sum(mass))
    if ENTROPY:
        tl.store(at + 2, exact_sum(tl.where(mass > 0, -shifted * mass, 0.0)))


@triton.jit
def _row_sums(
    sums: tl.tensor, row: tl.tensor, TILES: tl.constexpr, ENTROPY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the row's max, its sum of exp(x - max) and, if asked, that of (max - x) times it."""
    tile = tl.arange(0, triton.next_power_of_2(TILES))
    at = sums + (row * TILES + tile) * 3
    maxima, tile_sums = tl.load(at, tile < TILES, float("-inf")), tl.load(at + 1, tile < TILES, 0.0)
    row_max = tl.max(maxima)
    weight = tl.exp(maxima - row_max)
    spread = row_max
    if ENTROPY:
        spreads = tl.load(at + 2, tile < TILES, 0.0) + tile_sums * (row_max - maxima)
        spread = exact_sum(tl.where(weight > 0, spreads * weight, 0.0))
    return row_max, exact_sum(tile_sums * weight), spread


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["scale", "cutoff", "ids"])
def _pick_logprobs(
    logits: tl.tensor, scale: tl.tensor, cutoff: tl.tensor, sums: tl.tensor, ids: tl.tensor,
    out: tl.tensor, count: tl.tensor, VOCAB: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    row_max, row_sum, _ = _row_sums(sums, row, TILES, False)
    for first in range(0, count, 32):
        nth = first + tl.arange(0, 32)
        chosen = tl.load(ids + row * count + nth, nth < count, -1)
        picked = tl.load(logits + row * VOCAB + chosen, chosen >= 0, float("nan"))
        result = (_scaled(picked, scale, cutoff, row) - row_max) - tl.log(row_sum)
        tl.store(out + row * count + nth, result, nth < count)


@triton.jit
def _entropy(sums: tl.tensor, out: tl.tensor, TILES: tl.constexpr) -> None:
    await_inputs()
    row = tl.program_id(0).to(tl.int64)
    _, row_sum, spread = _row_sums(sums, row, TILES, True)
    tl.store(out + row, tl.log(row_sum) + spread / row_sum)


def _sums(logits: Tensor, scale: Tensor, cutoff: Tensor | None, for_entropy: bool) -> Tensor:
    rows, vocab = logits.shape
    tiles = triton.cdiv(vocab, _TILE.value)
    sums = logits.new_empty(rows, tiles, 3)
    launch(_tile_sums, (rows, tiles), logits, scale, cutoff, sums, vocab, for_entropy, num_warps=4)
    return sums


def logprobs(logits: Tensor, scale: Tensor, ids: Tensor, cutoff: Tensor | None) -> Tensor:
    rows, vocab = logits.shape
    sums, out = _sums(logits, scale, cutoff, False), logits.new_empty(ids.shape)
    arguments = (logits, scale, cutoff, sums, ids, out, ids.shape[1], vocab, sums.shape[1])
    launch(_pick_logprobs, (rows,), *arguments, num_warps=1)
    return out


def entropy(logits: Tensor, scale: Tensor) -> Tensor:
    sums, out = _sums(logits, scale, None, True), logits.new_empty(len(logits))
    launch(_entropy, (len(logits),), sums, out, sums.shape[1], num_warps=1)
    return out
