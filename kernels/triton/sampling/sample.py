"""Gumbel-max sampling with counter-based noise."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.triton.launch import await_inputs, launch

_TILE = tl.constexpr(2048)


@triton.jit
def gumbel(bits: tl.tensor) -> tl.tensor:
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log1p(-u): its series where 1 - u would lose the digits that give rare tokens their chance.
    series = u * tl.fma(u, tl.fma(u, tl.fma(u, 1 / 4, 1 / 3), 1 / 2), 1.0)
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))


@triton.jit
def _noise_words(key: tl.tensor, quad: tl.tensor) -> tl.tuple:
    """Token `i` gets word `i % 4` of Philox(stream; counter = (i // 4, 0, history))."""
    stream, past = tl.load(key), tl.load(key + 1)
    quad = quad.to(tl.uint32)
    zero = quad * 0
    low, high = zero + past.to(tl.uint32), zero + (past >> 32).to(tl.uint32)
    return tl.philox(stream, quad, zero, low, high)


@triton.jit
def _noise_of_tile(key: tl.tensor, tile: tl.tensor) -> tl.tensor:
    first, second, third, fourth = _noise_words(key, tile * (_TILE // 4) + tl.arange(0, _TILE // 4))
    return tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth))


@triton.jit
def _noise_of_ids(key: tl.tensor, ids: tl.tensor) -> tl.tensor:
    first, second, third, fourth = _noise_words(key, ids // 4)
    is_even = ids % 2 == 0
    return tl.where(ids % 4 < 2, tl.where(is_even, first, second), tl.where(is_even, third, fourth))


@triton.jit
def _best(scores: tl.tensor, ids: tl.tensor, VOCAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, ids, VOCAB))


@triton.jit(do_not_specialize=["key_stride"], do_not_specialize_on_alignment=["scale", "cutoff"])
def _tile_winners(
    logits: tl.tensor, scale: tl.tensor, cutoff: tl.tensor, keys: tl.tensor, key_stride: tl.tensor,
    listed: tl.tensor, scores: tl.tensor, winners: tl.tensor, VOCAB: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids = tile * _TILE + tl.arange(0, _TILE)
    noisy = tl.load(logits + row * VOCAB + ids, ids < VOCAB, float("-inf"))
    if cutoff is not None:
        noisy = tl.where(noisy < tl.load(cutoff + row), float("-inf"), noisy)
    row_scale = tl.load(scale + row)
    if row_scale != 0:
        key = keys + row * key_stride
        if listed is None:
            noisy = noisy * row_scale + gumbel(_noise_of_tile(key, tile))
        else:
            own_ids = tl.load(listed + ids, ids < VOCAB, 0).to(tl.int32)
            noisy = noisy * row_scale + gumbel(_noise_of_ids(key, own_ids))
    best, winner = _best(noisy, ids, VOCAB)
    tl.store(scores + row * tl.num_programs(1) + tile, best)
    tl.store(winners + row * tl.num_programs(1) + tile, winner)


@triton.jit
def _row_winner(
    listed: tl.tensor, scores: tl.tensor, winners: tl.tensor, out: tl.tensor,
    VOCAB: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row, tile = tl.program_id(0), tl.arange(0, triton.next_power_of_2(TILES))
    tile_scores = tl.load(scores + row * TILES + tile, tile < TILES, float("-inf"))
    best, winner = _best(tile_scores, tl.load(winners + row * TILES + tile, tile < TILES, 0), VOCAB)
    is_found = (best > float("-inf")) & (winner < VOCAB)
    if listed is not None:
        winner = tl.load(listed + winner, is_found).to(tl.int32)
    tl.store(out + row, tl.where(is_found, winner, -1))


def draw(
    logits: Tensor, scale: Tensor, cutoff: Tensor | None, keys: Tensor, listed: Tensor | None = None
) -> Tensor:
    rows, vocab = logits.shape
    tiles = triton.cdiv(vocab, _TILE.value)
    scores = logits.new_empty(rows, tiles)
    winners = torch.empty_like(scores, dtype=torch.int32)
    out = winners.new_empty(rows)
    arguments = (logits, scale, cutoff, keys, keys.stride(0), listed, scores, winners, vocab)
    launch(_tile_winners, (rows, tiles), *arguments, num_warps=4)
    launch(_row_winner, (rows,), listed, scores, winners, out, vocab, tiles, num_warps=1)
    return out
