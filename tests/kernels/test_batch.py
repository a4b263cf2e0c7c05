"""What moves a batch from step to step on the device, and the sampler's steps around a draw."""

import numpy as np
import pytest
import torch

from rollout.kernels.batch import DONE, LAST_DRAWN, LISTED_STOP_IDS, Draws, Processors
from rollout.kernels.history import history_hash
from rollout.sampling.mask import Mask


def ints(target, values):
    return target.tensor(values, torch.int32)


def test_inputs_move_on_and_cross_into_the_next_page(logits_target):
    target = logits_target
    state = target.tensor([[0, 0, 5], [0, 0, 11], [0, 0, DONE], [0, 0, 13]], torch.int64)
    tokens, rows, positions = [7, LAST_DRAWN, LAST_DRAWN, 9], [1, 2, 3, 0], [63, 5, 62, 0]
    slots, next_pages = [[127, 5, 190, 0], [319, 69, 62, 0]], [[8, 0, 0, 0], [3, 0, 0, 0]]
    columns = ints(target, [tokens, rows, positions, [0] * 4, *slots, *next_pages])
    first, second = (target.ops.next_inputs(columns, state).tolist() for _ in range(2))
    assert first == [[7, 0, 13, 0], [1, 0, 1, 0], positions, *slots]
    assert second[:3] == [[11, 0, 13, 0], [1, 0, 1, 0], [64, 6, 63, 1]]
    assert second[3:] == [[512, 6, 191, 1], [192, 70, 63, 1]]


def test_a_draw_extends_the_history_and_the_counts_and_a_stop_id_lasts(logits_target):
    target, past = logits_target, np.array([5, 0, 299, 7])
    begun = [4, history_hash(past[:2]), 0]
    state = target.tensor([[9, 9, 9], begun, begun, begun], torch.int64)
    stop_ids = np.full((LISTED_STOP_IDS, 3), -1)
    stop_ids[-1, 1] = 299
    draws = Draws(*(ints(target, x) for x in ([1, 2, 3], [2] * 3, [0, 1, 2], [3] * 3, stop_ids)))
    counts = ints(target, np.zeros((4, 300)))
    for tokens in ([299, 299, -1], [7, 7, 7]):
        target.ops.advance(state, draws, ints(target, tokens), counts)
    assert state[:2].tolist() == [[9, 9, 9], [4, history_hash(past), 7]]
    assert history_hash(past) != history_hash(past[::-1])
    assert state[2:, 2].tolist() == [DONE, DONE]
    assert (draws.positions.tolist(), draws.cursors.tolist()) == ([4] * 3, [6, 7, 8])
    assert counts[1].nonzero().flatten().tolist() == [7, 299]
    assert counts[1].sum() == 4


def test_each_listed_stop_id_ends_a_row(logits_target):
    target, rows = logits_target, np.arange(1 + LISTED_STOP_IDS)
    state, zeros = target.tensor(np.zeros((len(rows), 3)), torch.int64), 0 * rows
    stop_ids = np.tile(rows[1:, None], len(rows))
    draws = Draws(*(ints(target, x) for x in (rows, zeros, zeros, zeros, stop_ids)))
    target.ops.advance(state, draws, ints(target, rows), None)
    assert state[:, 2].tolist() == [0] + [DONE] * LISTED_STOP_IDS


def test_records_wrap_around_the_ring_and_padding_leaves_none(logits_target):
    target = logits_target
    ring = torch.zeros(4, 1500, dtype=torch.int32, pin_memory=target.device == "cuda")
    values = ints(target, np.arange(1, 3601).reshape(3, 1200))
    target.ops.record(ring, ints(target, [3, 4, -1]), values, ints(target, [1200, 2, 1200]))
    expected = values.cpu()  # Waits for the device.
    assert torch.equal(ring[3, :1200], expected[0])
    assert torch.equal(ring[0, :2], expected[1, :2])
    assert not ring[1:3].any()


def test_biases_then_penalties_then_bans(logits_target):
    target, vocab, rng = logits_target, 2500, np.random.default_rng(0)
    logits = target.randn(4, vocab, scale=3)
    counts = rng.choice([0, 0, 0, 1, 2, 3, 6], (3, vocab))
    ids, biases = rng.permutation(vocab)[:300], rng.normal(0, 4, 300).astype(np.float32)
    edits = np.vstack((np.column_stack((ids, biases.view(np.int32))), [[ids[0], 0], [17, 0]]))
    sizes = np.array([[1.3, 0.25, -0.7], [1.3, 0.25, -0.7], [1, 0, 0], [0.9, 0, 0.1]], np.float32)
    processors = Processors(
        *(ints(target, x) for x in ([2, 2, -1, 1], [0, 1, 0, 0], [0, 40, 0, 0])),
        *(target.tensor(x.copy()) for x in sizes.T),
        *(ints(target, x) for x in ([0, 0, 0, 0], [300, 300, 300, 0], [302, 302, 300, 0])),
        *(ints(target, x) for x in ([6, 6, 0, 0], edits)),
    )
    out = torch.empty_like(logits)
    positions = ints(target, [5, 6, 5, 5])
    target.ops.process_logits(logits, ints(target, counts), positions, processors, out)

    expected = logits.cpu().numpy().copy()
    expected[:3, ids] += biases
    own = np.stack((counts[2], counts[2] + 2 * (np.arange(vocab) == 40), 0 * counts[0], counts[1]))
    (repetition, presence, frequency), times = sizes.T[..., None], (own // 2).astype(np.float32)
    changed = np.where(expected < 0, expected * repetition, expected / repetition)
    expected = np.where(own > 0, changed - frequency * times - presence * (times > 0), expected)
    expected[0, [ids[0], 17]] = -np.inf
    assert np.array_equal(out.cpu().numpy(), expected)


@pytest.mark.parametrize("vocab", [50, 70_001])
def test_the_kept_ids_are_listed_or_packed_whichever_is_shorter(logits_target, vocab):
    target, words = logits_target, -(-vocab // 32)
    logits = target.randn(5, vocab)
    logits[2, ::3] = -torch.inf
    ranked = logits.sort(descending=True).values
    cutoff = target.tensor([ranked[0, words - 2], ranked[1, words - 1], -np.inf, -np.inf, 0])
    tokens, scale = logits.argmax(1).int(), target.tensor([1, 1, 1, 0, 1])
    runs, sizes = target.ops.kept_ids(logits, scale, cutoff, tokens, ints(target, [1, 1, 1, 1, 0]))
    assert sizes.tolist() == [words - 1, words, words, 1, 0]
    flat = torch.cat([run[:size] for run, size in zip(runs, sizes.tolist(), strict=True)])
    mask = Mask(flat.cpu().numpy(), sizes.cpu().numpy(), vocab)
    for row in range(3):
        kept = (logits[row] >= cutoff[row]) & logits[row].isfinite()
        assert mask[row].tolist() == kept.nonzero().flatten().tolist()
    assert mask[3].tolist() == [tokens[3]]
