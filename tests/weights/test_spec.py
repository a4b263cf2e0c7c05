"""Where a fused weight keeps each parameter's rows, and which rows each rank holds."""

from itertools import combinations

import pytest
import torch

from rollout.weights.spec import Part, Section, WeightSpec


def test_a_part_may_be_written_in_any_pieces():
    part = Part((6, 1), [range(0, 6, 2), range(1, 6, 2)])  # Gates on top, stored interleaved.
    values = torch.arange(1.0, 7.0)[:, None]
    for start, stop in combinations(range(7), 2):
        weight, expected = torch.zeros(6, 1), torch.zeros(6, 1)
        part.write(weight, values[start:stop], start)
        expected[start:stop] = values[start:stop]
        assert weight.flatten().tolist() == expected[[0, 3, 1, 4, 2, 5]].flatten().tolist()
        assert torch.equal(part.read(weight), expected)


@pytest.mark.parametrize(
    ("tp_size", "rows"),
    [
        (2, [[0, 1, 2, 3, 8, 9], [4, 5, 6, 7, 10, 11]]),
        (4, [[0, 1, 8, 9], [2, 3, 8, 9], [4, 5, 10, 11], [6, 7, 10, 11]]),
    ],
)
def test_ranks_hold_whole_heads_and_share_them_if_there_are_too_few(tp_size, rows):
    spec = WeightSpec("qk", (12, 5), torch.float32, {}, [Section(8, unit=2), Section(4, unit=2)])
    assert [spec.rank_rows(rank, tp_size).tolist() for rank in range(tp_size)] == rows
    assert spec.rank_shape(tp_size) == (len(rows[0]), 5)
