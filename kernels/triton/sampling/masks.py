"""The ids that each row could have drawn: packed into bits, and then listed if they are few."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.triton.launch import await_inputs, launch

_PACKED_WORDS, _LISTED_WORDS = tl.constexpr(128), tl.constexpr(2048)
_LEAST_FINITE = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _bit_counts(words: tl.tensor) -> tl.tensor:
    words = words.to(tl.uint32, bitcast=True)
    words -= words >> 1 & 0x55555555
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return ((words + (words >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit(do_not_specialize_on_alignment=["scale", "cutoff", "wanted"])
def _pack(
    logits: tl.tensor, scale: tl.tensor, cutoff: tl.tensor, tokens: tl.tensor, wanted: tl.tensor,
    bits: tl.tensor, VOCAB: tl.constexpr, WORDS: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    row = tl.program_id(1).to(tl.int64)
    if tl.load(wanted + row) > 0:
        word, bit = tl.program_id(0) * _PACKED_WORDS + tl.arange(0, _PACKED_WORDS), tl.arange(0, 32)
        ids = word[:, None] * 32 + bit[None, :]
        values = tl.load(logits + row * VOCAB + ids, ids < VOCAB, float("-inf"))
        kept = values >= tl.where(tl.load(scale + row) == 0, float("nan"), _LEAST_FINITE)
        if cutoff is not None:
            kept &= values >= tl.load(cutoff + row)
        kept |= ids == tl.maximum(tl.load(tokens + row), 0)
        packed = tl.sum(kept.to(tl.int32) << bit[None, :], 1)
        tl.store(bits + row * WORDS + word, packed, word < WORDS)


@triton.jit(do_not_specialize_on_alignment=["wanted"])
def _list(
    bits: tl.tensor, wanted: tl.tensor, runs: tl.tensor, lengths: tl.tensor, WORDS: tl.constexpr
) -> None:
    await_inputs()
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, _LISTED_WORDS)
    bits, runs = bits + row * WORDS, runs + row * WORDS
    words, total, listed = tl.where(tl.load(wanted + row) > 0, WORDS, 0), 0, 0
    for first in range(0, words, _LISTED_WORDS):
        total += tl.sum(_bit_counts(tl.load(bits + first + lane, first + lane < WORDS, 0)))
    tl.store(lengths + row, tl.minimum(total, WORDS))
    for first in range(0, words, _LISTED_WORDS):
        word = first + lane
        left = tl.load(bits + word, word < WORDS, 0)
        if total >= WORDS:
            tl.store(runs + word, left, word < WORDS)
        else:
            counts = _bit_counts(left)
            at = runs + listed + tl.cumsum(counts) - counts
            for nth in range(tl.max(counts)):
                lowest = left & -left
                tl.store(at + nth, word * 32 + _bit_counts(lowest - 1), nth < counts)
                left ^= lowest
            listed += tl.sum(counts)


def kept_ids(
    logits: Tensor, scale: Tensor, cutoff: Tensor | None, tokens: Tensor, wanted: Tensor
) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    words = triton.cdiv(vocab, 32)
    bits, runs = tokens.new_empty(rows, words), tokens.new_empty(rows, words)
    lengths, grid = tokens.new_empty(rows), (triton.cdiv(words, _PACKED_WORDS.value), rows)
    launch(_pack, grid, logits, scale, cutoff, tokens, wanted, bits, vocab, words, num_warps=4)
    launch(_list, (rows,), bits, wanted, runs, lengths, words, num_warps=8)
    return runs, lengths
