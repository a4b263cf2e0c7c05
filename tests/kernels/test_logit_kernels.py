import math

import numpy as np
import pytest
import torch
from scipy import stats

from rollout.kernels.cpu.sample import gumbel


def keys_for(target, rows, seed=0):
    keys = np.random.default_rng(seed).integers(-(2**63), 2**63 - 1, (rows, 2))
    return target.tensor(keys, torch.int64)


def cutoffs(target, logits, settings):
    temperature, top_k, top_p, min_p = np.array(settings, float).T
    with np.errstate(divide="ignore"):
        log_min_p = target.tensor(np.log(min_p))
    scale, top_k = target.tensor(1 / temperature), target.tensor(top_k, torch.int32)
    return target.ops.cutoffs(logits, scale, top_k, target.tensor(top_p), log_min_p)


def kept_by_sorting(logits, temperature, top_k, top_p, min_p):
    ranked = (logits.double() / temperature).softmax(0).sort(descending=True).values
    ranked = ranked[: top_k or None]
    count = int((ranked.cumsum(0) < top_p * ranked.sum()).sum()) + 1 if top_p < 1 else len(ranked)
    return min(count, int((ranked >= min_p * ranked[0]).sum()))


@pytest.mark.parametrize("vocab", [50, 9001])
def test_logprobs_and_entropy_match_float64(logits_target, vocab):
    target = logits_target
    logits = target.randn(3, vocab, scale=4)
    logits[2, : vocab // 2] = -torch.inf
    scale = target.tensor([1, 1 / 0.6, 0.25])
    ids = target.tensor(np.arange(vocab - 120, vocab).reshape(3, 40) % vocab, torch.int32)
    exact = (logits.double() * scale[:, None]).log_softmax(1)
    actual = target.ops.logprobs(logits, scale, ids, None)
    torch.testing.assert_close(actual, exact.gather(1, ids.long()).float(), atol=1e-5, rtol=0)
    entropy = torch.special.entr(exact.exp()).sum(1).float()
    torch.testing.assert_close(target.ops.entropy(logits, scale), entropy, atol=1e-5, rtol=0)

    nothing_cut = torch.full_like(scale, -torch.inf)
    assert torch.equal(target.ops.logprobs(logits, scale, ids, nothing_cut), actual)
    alone = target.ops.logprobs(logits[1:2], scale[1:2], ids[1:2, :1], None)
    assert torch.equal(alone, actual[1:2, :1])

    exact = exact.masked_fill(logits < 1, -torch.inf).log_softmax(1).gather(1, ids.long())
    actual = target.ops.logprobs(logits, scale, ids, torch.ones_like(scale))
    torch.testing.assert_close(actual, exact.float(), atol=1e-5, rtol=0)


def test_broken_rows_give_nan_and_leave_the_others_alone(logits_target):
    target = logits_target
    logits = target.randn(4, 5000)
    logits[0, 4500], logits[1, 3], logits[2] = torch.nan, torch.inf, -torch.inf
    scale, keys = target.tensor([1.0] * 4), keys_for(target, 4)
    assert set(target.ops.likeliest(logits, 3).flatten().tolist()) <= set(range(5000))
    for cutoff in (None, cutoffs(target, logits, [(1, 5, 0.9, 0.01)] * 4)):
        tokens = target.ops.draw(logits, scale, cutoff, keys)
        assert ((tokens >= -1) & (tokens < 5000)).all()
        logprobs = target.ops.logprobs(logits, scale, tokens[:, None], None)
        assert logprobs.isnan().flatten().tolist() == [True, True, True, False]


@pytest.mark.parametrize("vocab", [100, 300, 9001])
def test_cutoffs_keep_what_sorting_keeps(logits_target, vocab):
    settings = [(1, 0, 1, 0), (1, 1, 1, 0), (0.7, 50, 1, 0), (1, 0, 0.8, 0), (2, 0, 0.999, 0)]
    settings += [(1.3, 50, 0.95, 0), (0.5, 0, 1, 0.05), (1, vocab - 1, 1e-9, 0), (3, 20, 0.9, 0.5)]
    settings += [(1, vocab - 2, 1, 0)]
    logits = logits_target.randn(len(settings), vocab, scale=3) - 9
    kept = (logits >= cutoffs(logits_target, logits, settings)[:, None]).sum(1).tolist()
    assert kept == [kept_by_sorting(row, *each) for row, each in zip(logits, settings, strict=True)]


def test_ties_are_kept_together_and_greedy_takes_the_lowest_id(logits_target):
    target = logits_target
    logits = target.randn(1, 5000)
    logits[0, [4999, 2100, 2101]] = 9
    assert (logits >= cutoffs(target, logits, [(1, 2, 1, 0)])).sum() == 3
    assert target.ops.draw(logits, target.tensor([0]), None, keys_for(target, 1)).item() == 2100


@pytest.mark.parametrize(("vocab", "count"), [(5, 5), (300, 140), (9001, 8)])
def test_the_likeliest_ids_are_those_of_a_stable_sort(logits_target, vocab, count):
    logits = logits_target.randn(4, vocab, scale=2)
    logits[1] = logits[1].round()  # Ties, and zeros of both signs.
    logits[2, 3:] = -torch.inf
    logits[3, -count:] += 20  # All from neighbouring groups, the last one among them.
    exact = (logits + 0.0).sort(descending=True, stable=True).indices[:, :count]
    assert logits_target.ops.likeliest(logits, count).tolist() == exact.tolist()


def test_a_draw_depends_on_its_key_alone(logits_target):
    target = logits_target
    logits, scale = target.randn(1, 4099, scale=0.1).repeat(6, 1), target.tensor([1.0] * 6)
    keys = target.tensor(
        [[1, 2], [1, 2], [2, 1], [1, 3], [1, 2 + 2**32], [1 + 2**32, 2]], torch.int64
    )
    tokens = target.ops.draw(logits, scale, None, keys).tolist()
    assert tokens[0] == tokens[1]
    assert len(set(tokens)) == 5
    assert target.ops.draw(logits[:1], scale[:1], None, keys[3:4]).item() == tokens[3]


def test_a_draw_among_listed_ids_has_the_noise_of_those_ids(logits_target):
    target, rows = logits_target, 12
    listed = target.tensor(np.sort(np.random.default_rng(0).permutation(9000)[:2100]), torch.int64)
    logits, scale = target.randn(rows, len(listed)), target.tensor([0, *[0.7] * (rows - 1)])
    logits[1] = -torch.inf
    spread = logits.new_full((rows, 9000), -torch.inf).index_copy_(1, listed, logits)
    for cutoff in (None, target.tensor([1.0] * rows)):
        arguments = scale, cutoff, keys_for(target, rows)
        tokens = target.ops.draw(logits, *arguments, listed)
        assert torch.equal(tokens, target.ops.draw(spread, *arguments))
        assert tokens[1] == -1


@pytest.mark.parametrize("settings", [(1, 0, 1, 0), (0.7, 40, 0.95, 0), (1.5, 0, 1, 0.01)])
def test_draws_fit_the_distribution(logits_target, settings):
    """A third of the mass lies in a tail of tokens that are each too rare to count alone."""
    target = logits_target
    if target.small:
        pytest.skip("too slow here")
    vocab, rows, rounds = 2500, 4000, 500 if target.device == "cuda" else 8
    order = torch.randperm(vocab, generator=torch.Generator().manual_seed(0))
    row = (-1.1 * (order + 1.0).log()).to(target.device)
    logits, scale = row.repeat(rows, 1), target.tensor([1 / settings[0]] * rows)
    cutoff = cutoffs(target, logits[:1], [settings]).repeat(rows)
    counts = torch.zeros(vocab, dtype=torch.int64)
    for each in range(rounds):
        # Neighbouring keys, which a weak generator would give related noise.
        keys = target.tensor(np.column_stack((np.full(rows, each), np.arange(rows))), torch.int64)
        counts += order[target.ops.draw(logits, scale, cutoff, keys).cpu()].bincount(
            minlength=vocab
        )

    kept = kept_by_sorting(row, *settings)
    assert counts[kept:].sum() == 0
    exact = (row.double().sort(descending=True).values[:kept] / settings[0]).softmax(0).cpu()
    edges = np.unique(np.geomspace(1, kept + 1, 60).astype(int))[:-1] - 1
    observed = np.add.reduceat(counts[:kept].numpy(), edges)
    expected = np.add.reduceat(exact.numpy(), edges) * rows * rounds
    assert stats.chisquare(observed, expected).pvalue > 1e-3


def test_noise_is_finite_and_exact_at_both_ends(logits_target):
    target = logits_target
    bits = np.array([0, 1, 2**8, 2**20, 2**27 - 9, 2**27 + 9, 2**31, 2**32 - 1], np.uint32)
    if target.device == "cpu" and not target.small:
        noise = gumbel(torch.from_numpy(bits))
    else:
        from tests.kernels.probes import gumbel_of

        noise = torch.empty(8, device=target.device)
        gumbel_of[(1,)](target.tensor(bits.view(np.int32), torch.int32), noise)
    exact = [-math.log(-math.log1p(-min((int(each) + 0.5) / 2**32, 1 - 2**-24))) for each in bits]
    assert noise.tolist() == pytest.approx(exact, abs=1e-5)


@pytest.mark.gpu
def test_logits_of_over_two_billion_elements():
    from tests.kernels.conftest import _target

    target, vocab = _target("cuda-bfloat16"), 151_936
    rows = 2**31 // vocab + 9
    logits = target.ops.logits(target.randn(1, 64).repeat(rows, 1), target.randn(vocab, 64, seed=1))
    scale, keys = target.tensor([0.2] * rows), keys_for(target, 1).repeat(rows, 1)
    cutoff = cutoffs(target, logits, [(5, 50, 0.9, 0)] * rows)
    tokens = target.ops.draw(logits, scale, cutoff, keys)
    logprobs = target.ops.logprobs(logits, scale, tokens[:, None], cutoff)
    assert torch.equal(logits[-1], logits[0])
    assert len(tokens.unique()) == len(logprobs.unique()) == 1


def test_the_soft_cap(logits_target):
    logits, cap = logits_target.randn(3, 1100, scale=40), logits_target.ops.soft_cap
    logits[0, :2] = logits_target.tensor([1e30, -1e30])
    capped = cap(logits.clone(), 30.0)
    logits_target.assert_close(capped, (logits.double() / 30).tanh() * 30)
    assert torch.equal(cap(logits[2:].clone(), 30.0), capped[2:])
