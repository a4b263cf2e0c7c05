"""The decode work list, on page tables that share as the branches of a tree do."""

import numpy as np
import pytest

from rollout.kernels.layout import CHUNK_PAGES, PAGE, Heads, Spans

plan = pytest.importorskip("rollout.kernels.triton.attention.decode_plan")


def items_of(work, tokens):
    """Each item as (is wide, its tokens, first tile, end, its pages)."""
    table = work[plan.HEADER_WORDS + plan.TOKEN_WORDS * tokens :][: work[0] * plan.ITEM_WORDS]
    for index, (at, count, pages, first, end, _) in enumerate(table.reshape(work[0], -1).tolist()):
        held = work[pages + first : pages + -(-end // PAGE)]
        yield index < work[1], work[at : at + count].tolist(), first, end, held


@pytest.mark.parametrize("seed", range(40))
def test_every_token_sees_each_of_its_keys_once_and_in_order(seed):
    rng, rows, tiles = np.random.default_rng(seed), 60, 48
    heads = Heads(8 * int(rng.choice([1, 3, 4, 16])), 8, 64)
    pages = np.arange(rows * tiles, dtype=np.int32).reshape(rows, tiles)
    for row in range(1, rows):
        shared = rng.choice([0, 8, 19, 32, 40, 40, 40])
        pages[row, :shared] = pages[rng.integers(min(row, 3)), :shared]
    positions = rng.integers([0, 40 * PAGE][seed % 2], (tiles - 1) * PAGE, rows)
    horizon, room = int(rng.choice([1, 5, PAGE])), int(rng.choice([3, 4, 6])) * rows
    processors, unshared = int(rng.choice([4, 132, 400])), np.arange(pages.size, dtype=np.int32)
    tables = np.stack((pages, unshared.reshape(pages.shape)))
    work, second = plan.work_list(
        Spans(positions, np.ones(rows), tables, horizon), heads, processors, room
    )
    for (_, tokens, first, _, held), same in zip(
        items_of(second, rows), items_of(work, rows), strict=True
    ):
        assert tokens == same[1]
        assert positions[tokens[0]] == positions[tokens].min()
        assert np.array_equal(held, tables[1, tokens[0], first : first + len(held)])
    assert len(work) <= plan.work_words(rows, tiles * PAGE)

    runs, states = [[] for _ in range(rows)], []
    for is_wide, tokens, first, end, held in items_of(work, rows):
        assert len(tokens) * heads.group <= plan.item_rows(heads)[int(is_wide)]
        assert end % plan.CHUNK == 0 or not is_wide
        assert len(held) <= CHUNK_PAGES or (is_wide and first == 0)
        for token in tokens:
            assert np.array_equal(held, pages[token, first : first + len(held)])
            runs[token].append((first * PAGE, end))
    for token, each in enumerate(runs):
        starts, ends = zip(*sorted(each), strict=True)
        assert (*starts, positions[token] + horizon) == (0, *ends)
        assert work[plan.HEADER_WORDS + rows + token] == (ends[0] - 1) // plan.CHUNK
        states += [work[plan.HEADER_WORDS + token] + (end - 1) // plan.CHUNK for end in ends]
    assert states == list(range(len(states)))
    assert len(states) <= room


def test_the_states_follow_the_pool_and_not_the_longest_sequence():
    assert plan.most_states(256, 262_144, pages=8192) == plan.most_states(256, 32_768, 8192) < 3000


def test_a_group_reads_its_prompt_in_one_item():
    pages = np.arange(256 * 66, dtype=np.int32).reshape(256, 66)
    pages[:, :64] = pages[::16, :64].repeat(16, 0)
    spans = Spans(np.full(256, 4200), np.ones(256), pages[None])
    (work,) = plan.work_list(spans, Heads(32, 8, 128), processors=132, room=10_000)
    wide = [(len(tokens), end) for is_wide, tokens, _, end, _ in items_of(work, 256) if is_wide]
    assert wide == [(16, 4096)] * 16


@pytest.mark.parametrize(("query_heads", "together"), [(32, 4), (64, 2)])
def test_a_token_and_its_drafts_read_their_last_chunk_in_narrow_items(query_heads, together):
    pages = np.arange(3 * 8, dtype=np.int32).reshape(3, 8).repeat(4, 0)
    spans = Spans(np.full(12, 300), np.ones(12), pages[None], horizon=20, width=4)
    (work,) = plan.work_list(spans, Heads(query_heads, 8, 128), processors=132, room=100)
    found = sorted((is_wide, tokens, end) for is_wide, tokens, _, end, _ in items_of(work, 12))
    assert found == [(False, each, 320) for each in np.arange(12).reshape(-1, together).tolist()]
