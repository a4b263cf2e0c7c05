"""The work list of decode attention, as one int32 array.

This is cascade attention. An item is some tokens and a run of keys that they all see, so a shared
prompt is read once for all its samples. Sharing is found in the first cache group's block table,
whatever requests the tokens belong to. Tokens that share pages there have equal keys in every
group, so each group's list has the same items. An item reads the pages of its earliest token, whose
sliding window reaches furthest back.

- A narrow item has few tokens and one chunk, which may be partly written.
- A wide item has more tokens and whole chunks. If it starts at chunk 0 it may have several: chunks
  merge from left to right, so only a prefix can be merged early without changing any bit.

The array holds the number of items and of wide items; each token's position; the first chunk that
each token has a state for; the items, wide ones first; their tokens; and their pages.
"""

import numpy as np
import triton
from numpy.typing import NDArray

from rollout.kernels.layout import CHUNK_PAGES, PAGE, Heads, unroll

CHUNK = CHUNK_PAGES * PAGE
HEADER_WORDS = 2
# Where its tokens are, how many, where tile 0's page would be, first tile, end, first token.
ITEM_WORDS = 6
_LEAST_SAVING = 0.3  # Of the keys that narrow items alone would read.


def item_rows(heads: Heads) -> tuple[int, int]:
    """The query heads that a narrow and a wide item have room for."""
    narrow = max(16, triton.next_power_of_2(heads.group))
    return narrow, max(64, narrow)


def max_chunks(max_length: int) -> int:
    return -(-max_length // CHUNK)


def work_words(max_rows: int, max_length: int) -> int:
    return HEADER_WORDS + max_rows * (2 + max_chunks(max_length) * (ITEM_WORDS + 1 + CHUNK_PAGES))


def work_list(
    positions: NDArray[np.int64], block_tables: NDArray[np.int32], heads: Heads, processors: int
) -> list[NDArray[np.int32]]:
    """One for each cache group."""
    token, chunk = unroll(positions // CHUNK + 1)
    end = np.minimum(positions[token] + 1, (chunk + 1) * CHUNK)
    tiles = chunk[:, None] * CHUNK_PAGES + np.arange(CHUNK_PAGES)
    held = block_tables[0][token[:, None], np.minimum(tiles, (end[:, None] - 1) // PAGE)]
    # Longest first; equal ones together, and of those the earliest token first.
    order = np.lexsort((positions[token], held[:, -1], chunk * CHUNK - end))
    token, views = token[order], np.column_stack((chunk, end, held))[order]

    firsts, is_wide = _split(views, heads)
    members, (chunk, end) = np.diff(firsts, append=len(token)), views[firsts, :2].T
    merged = np.zeros_like(positions)
    if is_wide.any():
        fair_share = int((end - chunk * CHUNK).sum()) * heads.kv // (processors * CHUNK)
        prefixes = _wide_prefixes(token, views[:, 0], firsts, members, is_wide)
        merged = np.maximum(np.minimum(prefixes, fair_share) - 1, 0)
        reach = merged[token[firsts]]
        end = np.where(is_wide & (chunk == 0), (reach + 1) * CHUNK, end)
        kept = np.flatnonzero((chunk == 0) | (chunk > reach))
        kept = kept[np.lexsort((chunk[kept] * CHUNK - end[kept], ~is_wide[kept]))]
        firsts, members, chunk, end = (each[kept] for each in (firsts, members, chunk, end))
        is_wide = is_wide[kept]

    first_tile = chunk * CHUNK_PAGES
    lengths = -(-end // PAGE) - first_tile
    item, nth = unroll(lengths)
    tokens_at = HEADER_WORDS + 2 * len(positions) + len(firsts) * ITEM_WORDS
    pages_at = tokens_at + len(token) + np.cumsum(lengths) - lengths
    leader = token[firsts]
    items = np.column_stack(
        (tokens_at + firsts, members, pages_at - first_tile, first_tile, end, leader)
    )
    header = [len(items), is_wide.sum()]
    shared = np.concatenate((header, positions, merged, items.ravel(), token), dtype=np.int32)
    item_pages = block_tables[:, leader[item], first_tile[item] + nth]
    return [np.concatenate((shared, pages)) for pages in item_pages]


def _split(views: NDArray[np.int64], heads: Heads) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Cuts each run of equal views into items. Returns where they start, and which are wide.

    A launch with any wide item is slower on the narrow ones, so they must save enough together.
    """
    narrow, wide = (rows // heads.group for rows in item_rows(heads))
    starts = np.flatnonzero(np.append(True, (views[1:] != views[:-1]).any(1)))
    sizes = np.diff(starts, append=len(views))
    items, keys = -(-sizes // narrow), (views[starts, 1] - 1) % CHUNK + 1
    is_wide = (items > 1) & (keys == CHUNK)
    is_wide &= (items - 1) @ is_wide * CHUNK > _LEAST_SAVING * (items @ keys)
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
