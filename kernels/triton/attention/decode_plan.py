"""The work list of decode attention, as one int32 array.

This is cascade attention. An item is some tokens and a run of keys that they all see, so a shared
prompt is read once for all its samples. Sharing is found in the first cache group's block table,
whatever requests the tokens belong to. Tokens that share pages there have equal keys in every
group, so each group's list has the same items. An item reads the pages of its earliest token, whose
sliding window reaches furthest back.

- A narrow item has few tokens and one chunk. If that is partly written, they are one token, or one
  and its drafts.
- A wide item has more tokens and whole chunks. If it starts at chunk 0 it may have several: chunks
  merge from left to right, so only a prefix can be merged early without changing any bit.

A list serves every step within the horizon. An item's end is where it will be in the last of those,
and the kernel cuts it short at its last live token's position.

The array holds the number of items and of wide items; for each token, where chunk 0's state would
be, the first chunk that it has a state for, its position, and a 1; the items, wide ones first;
their tokens; and their pages.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import triton
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.layout import CHUNK_PAGES, PAGE, Heads, Spans, unroll

CHUNK = CHUNK_PAGES * PAGE
HEADER_WORDS, TOKEN_WORDS = 2, 4
# Where its tokens are, how many, where tile 0's page would be, first tile, end, first token.
ITEM_WORDS = 6
LATENT_ROWS = 32  # The most query heads of one program of MLA.
_LEAST_SAVING = 0.3  # Of the keys that narrow items alone would read.


def item_rows(heads: Heads) -> tuple[int, int]:
    """The query heads that a narrow and a wide item have room for."""
    if heads.latent:  # Several programs may share an item, so a wide one fills them exactly.
        return max(LATENT_ROWS, heads.group), math.lcm(LATENT_ROWS, heads.group)
    narrow = max(16, triton.next_power_of_2(heads.group))
    return narrow, max(64, narrow)


def max_chunks(max_length: int) -> int:
    return -(-max_length // CHUNK)


def work_words(max_rows: int, max_length: int) -> int:
    item_words = max_chunks(max_length) * (ITEM_WORDS + 1 + CHUNK_PAGES)
    return HEADER_WORDS + max_rows * (TOKEN_WORDS + item_words)


def most_states(max_rows: int, max_length: int, pages: int) -> int:
    """Room for twice the pool's chunks. A token can always do with three states: one for all its
    full chunks, and two for those that it writes within the horizon."""
    return min(max_rows * max_chunks(max_length), 3 * max_rows + 2 * pages // CHUNK_PAGES)


def planned_progress(work: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """The tokens' positions in the first step, and that all are live."""
    at = HEADER_WORDS + 2 * tokens
    return work[at : at + tokens], work[at + tokens : at + 2 * tokens]


def work_list(spans: Spans, heads: Heads, processors: int, room: int) -> list[NDArray[np.int32]]:
    """One for each cache group. There is `room` for so many states."""
    positions, chunks = spans.starts, (spans.starts + spans.horizon - 1) // CHUNK + 1
    for folded in _prefixes_to_fold(spans):
        token, (firsts, members, chunk, end, is_wide), merged = _items(
            spans, chunks, folded, heads, processors
        )
        if (states := chunks - merged).sum() <= room:
            break

    first_tile = chunk * CHUNK_PAGES
    lengths = -(-end // PAGE) - first_tile
    item, nth = unroll(lengths)
    tokens_at = HEADER_WORDS + TOKEN_WORDS * len(positions) + len(firsts) * ITEM_WORDS
    pages_at = tokens_at + len(token) + np.cumsum(lengths) - lengths
    leader = token[firsts]
    items = np.column_stack(
        (tokens_at + firsts, members, pages_at - first_tile, first_tile, end, leader)
    )
    header = [len(items), is_wide.sum()]
    by_token = np.cumsum(states) - chunks, merged, positions, np.ones_like(positions)
    shared = np.concatenate((header, *by_token, items.ravel(), token), dtype=np.int32)
    item_pages = spans.block_tables[:, leader[item], first_tile[item] + nth]
    return [np.concatenate((shared, pages)) for pages in item_pages]


def _prefixes_to_fold(spans: Spans) -> Iterator[NDArray[np.int64]]:
    """How many leading chunks of each token must come to one state, for ever fewer states in all:
    none, then those that it shares, and then all that are full."""
    yield np.zeros_like(spans.starts)
    full = (spans.starts + 1) // CHUNK
    token, chunk = unroll(full)
    pages = _last_pages(spans, token, chunk)
    is_shared, shared = np.bincount(pages)[pages] > 1, np.zeros_like(full)
    np.maximum.at(shared, token[is_shared], chunk[is_shared] + 1)
    yield shared
    yield full


def _last_pages(spans: Spans, token: NDArray[np.int64], chunk: NDArray[np.int64]) -> NDArray[Any]:
    """Tokens that share a full chunk's last page have equal keys up to its end."""
    pages: NDArray[Any] = spans.block_tables[0, token, (chunk + 1) * CHUNK_PAGES - 1]
    return pages


def _items(
    spans: Spans,
    chunks: NDArray[np.int64],
    folded: NDArray[np.int64],
    heads: Heads,
    processors: int,
) -> tuple[NDArray[np.int64], tuple[NDArray[Any], ...], NDArray[np.int64]]:
    """Returns the items' tokens end to end; for each item where its tokens start, how many they
    are, its first chunk, its end and whether it is wide; and each token's first state's chunk."""
    positions, (token, chunk) = spans.starts, unroll(chunks)
    end = np.minimum((positions + spans.horizon)[token], (chunk + 1) * CHUNK)
    # Equal keys mark the tokens that may be in one item. For a chunk that is not full the key is
    # negative, and only a token's drafts have it too.
    key = -1 - token // spans.width
    full = np.flatnonzero((chunk + 1) * CHUNK <= positions[token] + 1)
    deepest = np.maximum(chunk[full], folded[token[full]] - 1)
    key[full] = _last_pages(spans, token[full], deepest) * chunks.max() + deepest
    # Longest first; equal ones together, and of those the earliest token first.
    order = np.lexsort((positions[token], chunk, key, chunk * CHUNK - end))
    token, chunk, end, key = token[order], chunk[order], end[order], key[order]

    starts = np.flatnonzero(np.append(True, (key[1:] != key[:-1]) | (chunk[1:] != chunk[:-1])))
    firsts, is_wide = _split(
        heads,
        len(token),
        starts,
        keys=end[starts] - chunk[starts] * CHUNK,
        may_be_wide=key[starts] >= 0,
        must_be_wide=chunk[starts] < folded[token[starts]],
    )
    members, merged = np.diff(firsts, append=len(token)), np.zeros_like(positions)
    items = firsts, members, chunk[firsts], end[firsts], is_wide
    if is_wide.any():
        prefixes = _wide_prefixes(token, chunk, firsts, members, is_wide)
        chunk, end = items[2:4]
        fair_share = int((end - chunk * CHUNK).sum()) * heads.kv // (processors * CHUNK)
        merged = np.maximum(np.maximum(np.minimum(prefixes, fair_share), folded) - 1, 0)
        reach = merged[token[firsts]]
        end = np.where(is_wide & (chunk == 0), (reach + 1) * CHUNK, end)
        kept = np.flatnonzero((chunk == 0) | (chunk > reach))
        kept = kept[np.lexsort((chunk[kept] * CHUNK - end[kept], ~is_wide[kept]))]
        items = firsts[kept], members[kept], chunk[kept], end[kept], is_wide[kept]
    return token, items, merged


def _split(
    heads: Heads,
    total: int,
    starts: NDArray[np.int64],
    keys: NDArray[np.int64],
    may_be_wide: NDArray[np.bool_],
    must_be_wide: NDArray[np.bool_],
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Cuts each run of tokens that see the same keys into items. Returns where those start, and
    which are wide.

    A launch with any wide item is slower on the narrow ones, so they must save enough together.
    """
    narrow, wide = (rows // heads.group for rows in item_rows(heads))
    sizes = np.diff(starts, append=total)
    items = -(-sizes // narrow)
    is_wide = may_be_wide & (items > 1)
    is_wide &= (items - 1)[is_wide].sum() * CHUNK > _LEAST_SAVING * (items @ keys)
    is_wide |= must_be_wide
    room = np.where(is_wide, wide, narrow)
    run, nth = unroll(-(-sizes // room))
    return starts[run] + nth * room[run], is_wide[run]


def _wide_prefixes(
    token: NDArray[np.int64],
    chunk: NDArray[np.int64],
    firsts: NDArray[np.int64],
    members: NDArray[np.int64],
    is_wide: NDArray[np.bool_],
) -> NDArray[np.int64]:
    """For each token, through how many leading chunks it is in wide items of the same tokens."""
    item = np.repeat(np.arange(len(firsts)), members)
    item_at = np.empty((token.max() + 1, chunk.max() + 2), np.int64)
    item_at[token, chunk] = item
    origin = item_at[token, 0]
    lowest, highest = np.minimum.reduceat(origin, firsts), np.maximum.reduceat(origin, firsts)
    unchanged = is_wide & (lowest == highest) & (members == members[lowest])
    goes_on = np.zeros(item_at.shape, bool)
    goes_on[token, chunk] = unchanged[item]
    prefixes: NDArray[np.int64] = goes_on.argmin(1)
    return prefixes
