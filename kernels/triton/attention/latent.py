"""Multi-head latent attention (MLA) in its absorbed form, for decode and prefill alike.

All heads attend to one cached vector a token, whose first part, the latent, is the value too. The
online softmax, the chunks and the work lists are those of the other attention kernels. The products
are transposed, with keys and latent dimensions on the left, where Hopper's wgmma needs 64 rows. So
a program may have only 32 query rows, and its accumulator of [512, 32] fits in the registers.

Prefill usually expands the latents to each head's keys and values, which takes fewer operations.
That gives other bits than decode's, so it is not done here.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged

from rollout.kernels.layout import Heads, LayerCache
from rollout.kernels.triton.attention import decode_plan
from rollout.kernels.triton.attention.decode import STATE_HEAD, merge_chunks
from rollout.kernels.triton.attention.online_softmax import (
    LOG2_E,
    NO_SCORE,
    empty_state,
    merge_states,
)
from rollout.kernels.triton.attention.prefill import block_tokens
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.launch import CHUNK_PAGES, PAGE, await_inputs, launch, prefetch_run
from rollout.kernels.triton.quantise import Fp8Copy
from rollout.kernels.triton.reductions import pairwise_sum

_HEADER = tl.constexpr(decode_plan.HEADER_WORDS)
_TOKEN = tl.constexpr(decode_plan.TOKEN_WORDS)
_ITEM = tl.constexpr(decode_plan.ITEM_WORDS)


@triton.jit
def _load_queries(
    rows: tl.tensor, live: tl.tensor, LATENT: tl.constexpr, ROTATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The latent and the rotated part of some queries. `rows` points at each."""
    wide = tl.arange(0, max(16, triton.next_power_of_2(LATENT)))[None, :]
    narrow = tl.arange(0, max(16, triton.next_power_of_2(ROTATED)))[None, :]
    return (
        tl.load(rows[:, None] + wide, live[:, None] & (wide < LATENT), 0.0),
        tl.load(rows[:, None] + LATENT + narrow, live[:, None] & (narrow < ROTATED), 0.0),
    )


@triton.jit
def _fold_tile(
    row_max: tl.tensor, sums: tl.tensor, acc: tl.tensor,
    queries: tl.tuple, keys: tl.tuple, visible: tl.tensor, SCALING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """One online softmax step. `sums` is [slots, query rows], and `acc` [latent, query rows]."""
    SCALE: tl.constexpr = SCALING * LOG2_E
    scores = tl.dot(keys[0], queries[0].T, input_precision="ieee")
    scores = tl.dot(keys[1], queries[1].T, scores, input_precision="ieee")
    scores = tl.where(visible, scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 0) * SCALE)
    rescale = tl.where(row_max == NO_SCORE, 0.0, tl.exp2(row_max - new_max))[None, :]
    probs = tl.exp2(tl.fma(scores, SCALE, -new_max[None, :]))
    acc = tl.dot(keys[0].T, probs.to(keys[0].dtype), acc * rescale, input_precision="ieee")
    return new_max, tl.fma(sums, rescale, probs), acc


@triton.jit
def _attend(
    query_rows: tl.tensor, live: tl.tensor, positions: tl.tensor,
    pool: tl.tensor, latents: tl.tensor_descriptor, rotated: tl.tensor_descriptor,
    block_table: tl.tensor, first: tl.tensor, end: tl.tensor,
    LATENT: tl.constexpr, ROTATED: tl.constexpr, SCALING: tl.constexpr, MERGES: tl.constexpr,
    PREFETCHES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The state of the keys from tile `first` up to position `end`. Unless it `MERGES`, they are
    all of one chunk.

    Slots past `end` may hold NaN, and 0 * NaN is NaN, so a ragged load puts zeros in their place.
    The last tile then needs no code after the loop, where ptxas 12.8 miscompiles these products.

    Shared memory holds only two tiles, so TMA cannot run a whole tile ahead. Where the keys must
    come from DRAM, it `PREFETCHES` the next tile into L2.
    """
    ROWS: tl.constexpr = live.shape[0]
    WIDTH: tl.constexpr = latents.block_shape[-1]
    TILE_BYTES: tl.constexpr = PAGE * (LATENT + ROTATED) * latents.dtype.primitive_bitwidth // 8
    queries = _load_queries(query_rows, live, LATENT, ROTATED)
    row_max, row_sum, acc = empty_state(ROWS, WIDTH)
    chunk_max, chunk_sums = row_max, tl.zeros((PAGE, ROWS), tl.float32)
    chunk_acc = tl.zeros((WIDTH, ROWS), tl.float32)
    tiles = tl.cdiv(end, PAGE)
    page = tl.load(block_table + first)  # One tile early, so that TMA can run ahead.
    for tile in range(first, tiles):
        slot, count = page * PAGE, tl.minimum(end - tile * PAGE, PAGE)
        page = tl.load(block_table + tl.minimum(tile + 1, tiles - 1))
        if PREFETCHES:
            prefetch_run(pool + page.to(tl.int64) * (PAGE * (LATENT + ROTATED)), TILE_BYTES)
        if MERGES and tile == tile // CHUNK_PAGES * CHUNK_PAGES:
            row_max, row_sum, acc = merge_states(
                row_max, row_sum, acc, chunk_max, pairwise_sum(chunk_sums.T), chunk_acc.T
            )
            chunk_max = tl.full((ROWS,), NO_SCORE, tl.float32)
        keys = load_ragged(latents, slot, count, [0, 0]), load_ragged(rotated, slot, count, [0, 0])
        visible = tl.arange(0, PAGE)[:, None] + tile * PAGE <= positions[None, :]
        chunk_max, chunk_sums, chunk_acc = _fold_tile(
            chunk_max, chunk_sums, chunk_acc, queries, keys, visible, SCALING
        )
    state = chunk_max, pairwise_sum(chunk_sums.T), chunk_acc.T
    if MERGES:
        state = merge_states(row_max, row_sum, acc, state[0], state[1], state[2])
    return state


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["positions", "is_live"])
def _latent_chunk_states(
    queries: tl.tensor, pool: tl.tensor,
    latents: tl.tensor_descriptor, rotated: tl.tensor_descriptor,
    work: tl.tensor, positions: tl.tensor, is_live: tl.tensor, states: tl.tensor, tokens: tl.tensor,
    HEADS: tl.constexpr, LATENT: tl.constexpr, ROTATED: tl.constexpr, SCALING: tl.constexpr,
    ROWS: tl.constexpr, HAS_WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """An item's rows are its tokens' heads, and each program along axis 0 takes `ROWS` of them."""
    await_inputs()
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, latents.block_shape[-1])[None, :]
    for index in range(tl.program_id(1), tl.load(work), tl.num_programs(1)):
        item = work + _HEADER + _TOKEN * tokens + index * _ITEM
        members, end, leader = tl.load(item + 1), tl.load(item + 4), tl.load(item + 5)
        if tl.program_id(0) * ROWS < members * HEADS:
            live = row < members * HEADS
            token = tl.load(work + tl.load(item) + row // HEADS, live, 0).to(tl.int64)
            state = tl.load(work + _HEADER + token).to(tl.int64) + (end - 1) // (CHUNK_PAGES * PAGE)
            end = tl.minimum(end, tl.load(positions + leader) + 1)
            end = tl.where((members > 1) | (tl.load(is_live + leader) > 0), end, 0)
            row_max, row_sum, acc = _attend(
                queries + (token * HEADS + row % HEADS) * (LATENT + ROTATED), live,
                tl.zeros((ROWS,), tl.int32) + (end - 1), pool, latents, rotated,
                work + tl.load(item + 2), tl.load(item + 3), end, LATENT, ROTATED, SCALING,
                MERGES=HAS_WIDE, PREFETCHES=True,
            )  # fmt: skip
            at = states + (state * HEADS + row % HEADS) * (STATE_HEAD + LATENT)
            tl.store(at, row_max, live)
            tl.store(at + 1, row_sum, live)
            tl.store(at[:, None] + STATE_HEAD + column, acc, live[:, None] & (column < LATENT))


@triton.jit
def _latent_prefill(
    queries: tl.tensor, pool: tl.tensor,
    latents: tl.tensor_descriptor, rotated: tl.tensor_descriptor, work: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, LATENT: tl.constexpr, ROTATED: tl.constexpr, SCALING: tl.constexpr,
    ROWS: tl.constexpr, STACKS: tl.constexpr,
) -> None:  # fmt: skip
    """A block's rows are its tokens' heads, and `STACKS` programs take `ROWS` of them each."""
    await_inputs()
    block, first_row = work + tl.program_id(0) // STACKS * 4, tl.program_id(0) % STACKS * ROWS
    first_token, start, end = tl.load(block).to(tl.int64), tl.load(block + 1), tl.load(block + 2)
    if start + first_row // HEADS < end:
        row, column = first_row + tl.arange(0, ROWS), tl.arange(0, latents.block_shape[-1])[None, :]
        positions, at = start + row // HEADS, first_token * HEADS + row
        _, row_sum, acc = _attend(
            queries + at * (LATENT + ROTATED), positions < end, positions, pool, latents, rotated,
            work + tl.load(block + 3), start * 0, end, LATENT, ROTATED, SCALING,
            MERGES=True, PREFETCHES=False,
        )  # fmt: skip
        mask = (positions < end)[:, None] & (column < LATENT)
        tl.store(out + at[:, None] * LATENT + column, acc / row_sum[:, None], mask)


def _operands(cache: LayerCache, heads: Heads) -> tuple[object, ...]:
    """The pool, and TMA descriptors of its two parts."""
    parts = cache.keys.flatten(0, 2).tensor_split([heads.value_dim], 1)
    blocks = ([PAGE.value, max(16, triton.next_power_of_2(each.shape[1]))] for each in parts)
    return cache.keys, *map(create_ragged_descriptor, parts, blocks)


def _shape(heads: Heads) -> tuple[object, ...]:
    return heads.query, heads.value_dim, heads.dim - heads.value_dim, heads.scaling


def _tiling(dtype: torch.dtype, card: Card, *, decodes: bool) -> tuple[int, dict[str, int]]:
    """A program's rows, and its options. A tile of 576 dimensions takes 72 KiB of shared memory.
    With one stage two programs would fit on a Hopper SM, but ptxas 12.8 then miscompiles wgmma."""
    if dtype == torch.float32:
        return 16, {"num_warps": 16, "num_stages": 1}
    if card.is_small:
        return 16, {"num_warps": 4, "num_stages": 1}
    return 16 if decodes else 32, {"num_warps": 4, "num_stages": 2}


def decode(
    queries: Tensor,
    cache: LayerCache,
    window: None,
    out: Tensor,
    *,
    tokens: int,
    work: Tensor,
    progress: tuple[Tensor, Tensor],
    states: Tensor,
    heads: Heads,
    max_length: int,
    has_wide: bool,
    card: Card,
    prefill: Callable[..., None] | None,
    fp8: Fp8Copy,
    sinks: None,
) -> None:
    """As `decode.attend`."""
    rows, options = _tiling(queries.dtype, card, decodes=True)
    stacks = triton.cdiv(decode_plan.item_rows(heads)[has_wide], rows)
    programs = min(tokens * decode_plan.max_chunks(max_length), 4 * tokens + 128, 65535)
    launch(
        _latent_chunk_states, (stacks, programs), queries, *_operands(cache, heads),
        work, *progress, states, tokens, *_shape(heads), rows, has_wide, **options,
    )  # fmt: skip
    merge_chunks(tokens, work, progress, states, out, heads, window, fp8, sinks)
    if prefill is not None:
        prefill()


def prefill(
    queries: Tensor,
    cache: LayerCache,
    window: None,
    out: Tensor,
    *,
    blocks: int,
    work: Tensor,
    heads: Heads,
    card: Card,
    fp8: tuple[None, None] = (None, None),
    sinks: None = None,
) -> None:
    """As `prefill.attend`. No FP8 GEMM reads these results, so they have no such copy."""
    rows, options = _tiling(queries.dtype, card, decodes=False)
    stacks = block_tokens(heads) * heads.query // rows
    launch(
        _latent_prefill, (blocks * stacks,), queries, *_operands(cache, heads), work, out,
        *_shape(heads), rows, stacks, **options,
    )  # fmt: skip
