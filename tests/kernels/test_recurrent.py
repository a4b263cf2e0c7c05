"""The gated delta net and Mamba2: close to float64, with equal bits however tokens are split."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from rollout.engine.cache.states import LAG
from rollout.engine.execution.state_pool import StatePool
from rollout.kernels.recurrent import (
    FOLD,
    DeltaHeads,
    DeltaWeights,
    MambaHeads,
    MambaWeights,
    Runs,
    run_table,
)

EPS, DRAFTS = 1e-6, 3
SMALL, NINE_B = DeltaHeads(1, 2, 64, 16, 4), DeltaHeads(16, 32, 128, 128, 4)


def shapes(target):
    if target.device == "cuda":
        mambas = MambaHeads(8, 128, 128, 80, 4), MambaHeads(2, 64, 256, 64, 4)
        return NINE_B, DeltaHeads(1, 3, 32, 64, 2), *mambas
    if target.small:
        return SMALL, MambaHeads(1, 1, 32, 48, 2)
    return SMALL, DeltaHeads(3, 9, 20, 7, 2), MambaHeads(3, 6, 20, 7, 4)


def long_memory(target, heads):
    """Decays from 0.7 to 0.9999."""
    dt_bias = torch.linspace(-9, -1, heads.value)
    conv = target.randn(heads.channels, heads.taps, scale=0.7)
    decay = target.randn(heads.value, scale=0.2), target.tensor(dt_bias, target.dtype)
    if isinstance(heads, DeltaHeads):
        return DeltaWeights(conv, *decay, target.randn(heads.value_dim, seed=1))
    skip, gain = target.randn(heads.value, seed=2), target.randn(heads.columns[0], seed=1)
    return MambaWeights(conv, target.randn(heads.channels, seed=3), *decay, skip, gain)


def exact_mamba(projected, heads, weights):
    conv, bias, a_log, dt_bias, skip, gain = (each.double() for each in weights)
    gates, inputs, steps = projected.double().split([len(gain), heads.channels, heads.value], 1)
    mixed = F.conv1d(F.pad(inputs.T, (heads.taps - 1, 0)), conv[:, None], bias, groups=len(conv)).T
    matrix, out = mixed.new_zeros(heads.value, heads.value_dim, heads.key_dim), []
    for row, dt in zip(F.silu(mixed), F.softplus(steps + dt_bias)[..., None, None], strict=True):
        x, *both = row.split(heads.columns[1:4])
        b, c = (each.view(heads.key, 1, -1).repeat_interleave(heads.group, 0) for each in both)
        x = x.view(heads.value, -1, 1)
        matrix = matrix * (-a_log.exp()[:, None, None] * dt).exp() + dt * x * b
        out.append(matrix @ c.mT + skip[:, None, None] * x)
    by_group = (torch.stack(out).flatten(1) * F.silu(gates)).unflatten(1, (heads.key, -1))
    return F.rms_norm(by_group, by_group.shape[2:], eps=EPS).flatten(1) * gain


def exact(projected, heads, weights):
    conv, a_log, dt_bias, gain = (each.double() for each in weights)
    inputs, gates, betas, rates = projected.double().split([heads.channels, *heads.columns[3:]], 1)
    mixed = F.conv1d(F.pad(inputs.T, (heads.taps - 1, 0)), conv[:, None], groups=len(conv)).T
    queries, keys, values = F.silu(mixed).split(heads.columns[:3], 1)
    queries, keys = (each.unflatten(1, (heads.key, -1)) for each in (queries, keys))
    queries, keys = (
        (each / (each.square().sum(2, True) + 1e-6).sqrt()).repeat_interleave(heads.group, 1)
        for each in (queries, keys)
    )
    decays = (-a_log.exp() * F.softplus(rates + dt_bias)).exp()
    matrix, out = keys.new_zeros(heads.value, heads.value_dim, heads.key_dim), []
    for query, key, value, decay, beta in zip(queries, keys, values, decays, betas, strict=True):
        matrix = matrix * decay[:, None, None]
        delta = beta.sigmoid()[:, None] * (
            value.view(len(key), -1) - (matrix * key[:, None]).sum(2)
        )
        matrix = matrix + delta[..., None] * key[:, None]
        out.append((matrix * query[:, None]).sum(2) * heads.key_dim**-0.5)
    return F.rms_norm(torch.stack(out), gain.shape, gain, EPS).flatten(1) * F.silu(gates)


def unwritten_pool(target, heads, slots):
    def full_of_nan(shape, dtype):
        return torch.full(shape, 255, dtype=dtype, device=target.device)

    return StatePool.carve(full_of_nan, [heads], slots, FOLD + LAG + DRAFTS, target.dtype)


def step(target, heads, weights, entries, pool=None):
    """An entry is (projection, start, slot, lag, depth). One of slot 0 is not live."""
    projections, starts, *columns = zip(*entries, strict=True)
    counts, (slots, lags, depths) = np.array([len(each) for each in projections]), np.array(columns)
    table = target.tensor(run_table(counts, slots, lags, depths), torch.int32)
    runs = Runs.of(table, len(counts), int(np.argmax(np.append(counts, 0) != 1)))
    positions = np.concatenate([a + np.arange(n) for a, n in zip(starts, counts, strict=True)])
    progress = (target.tensor(each, torch.int32) for each in (positions, slots.repeat(counts) > 0))
    recur = target.ops.plan_recurrence(runs, *progress, pool and pool.bases)
    recur = recur if isinstance(heads, DeltaHeads) else recur.mamba
    out = recur(torch.cat(projections), heads, weights, EPS, pool and pool.layers[0])
    return out.split(counts.tolist())


def test_against_float64(target):
    for heads in shapes(target):
        weights = long_memory(target, heads)
        projected = target.randn(20 if target.small else 600, sum(heads.columns))
        (out,) = step(target, heads, weights, [(projected, 0, 1, 0, 0)])
        formula = exact if isinstance(heads, DeltaHeads) else exact_mamba
        target.assert_close(out, formula(projected, heads, weights))


@pytest.mark.gate
def test_a_token_after_a_chunk_on_either_side_of_a_fold_has_the_bits_of_one_pass(target):
    lengths = FOLD, FOLD + 1  # The first is the longest that stays whole in the log.
    for heads in shapes(target):
        weights, pool = long_memory(target, heads), unwritten_pool(target, heads, len(lengths))
        own = target.randn(FOLD + 2, sum(heads.columns))
        (whole,) = step(target, heads, weights, [(own, 0, 1, 0, 0)])
        for slot, length in enumerate(lengths, 1):
            step(target, heads, weights, [(own[:length], 0, slot, 0, 0)], pool)
            (out,) = step(target, heads, weights, [(own[length, None], length, slot, 0, 0)], pool)
            assert torch.equal(out[0], whole[length])


@pytest.mark.gate
def test_any_chunks_drafts_and_dropped_tokens_give_the_bits_of_one_pass(target):
    rng, (rows, length) = random.Random(0), (2, 30) if target.small else (5, 150)
    for heads in shapes(target):
        weights, slots = long_memory(target, heads), range(1, rows + 1)
        inputs = {slot: target.randn(length, sum(heads.columns), seed=slot) for slot in slots}
        whole = step(target, heads, weights, [(inputs[slot], 0, slot, 0, 0) for slot in slots])
        pool = unwritten_pool(target, heads, rows)
        wrong, done = target.randn(1, sum(heads.columns), seed=99), dict.fromkeys(slots, 0)
        while going := [slot for slot in slots if done[slot] < length]:
            singles, chunks = [(wrong, 5, 0, 0, 0)], []
            for slot in rng.sample(going, rng.randint(1, len(going))):
                start, lag, own = done[slot], slot % 2 * LAG, inputs[slot]
                if rng.random() < 0.15 and start + 1 < length:
                    chunks.append((own[start : start + rng.randint(2, 24)], start, slot, lag, 0))
                    continue
                drafts = rng.choice([0, 0, DRAFTS])
                right = own[start : start + rng.randint(1, 1 + drafts)].split(1)
                tokens = [*right, *[wrong] * drafts][: 1 + drafts]
                singles += [(each, start + nth, slot, lag, nth) for nth, each in enumerate(tokens)]
            entries = singles + chunks
            for (given, start, slot, _, _), out in zip(
                entries, step(target, heads, weights, entries, pool), strict=True
            ):
                if given is not wrong:
                    done[slot] = start + len(out)
                    assert torch.equal(out, whole[slot - 1][start : done[slot]])
                assert out.isfinite().all()
            if going[0] % 2 and done[going[0]] and rng.random() < 0.1:  # It runs past its end.
                for nth in range(LAG + 1):
                    entry = wrong, done[going[0]] + nth, going[0], LAG, 0
                    step(target, heads, weights, [entry], pool)


@pytest.mark.parametrize("one_gate", [False, True])
def test_the_sigmoid_gate(target, one_gate):
    x, added, both = (target.randn(3, 1100, seed=seed) for seed in range(3))
    gates = both.float()[:, -1:] if one_gate else torch.cat((x, both), 1)[:, 1100:]
    product = x.double() * gates.double().sigmoid()
    target.assert_close(target.ops.sigmoid_gate(x, gates), product)
    target.assert_close(target.ops.sigmoid_gate(x, gates, added), product + added)
