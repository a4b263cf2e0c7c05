"""Logprob modes, filters, seeds and broken rows, through the engine."""

import math
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import stats

from rollout import SamplingParams, to_batch
from tests.tiny import VOCAB, exact_logprobs, open_engine, picked, random_ids, tiny_model, trace

PROMPT = random_ids(9)


@pytest.fixture(scope="module")
def exact_engine(w0, device):
    with open_engine(w0, device, dtype="float32", max_running=512, kv_tokens=65536) as engine:
        yield engine


def test_temperatures_in_one_batch_match_transformers(exact_engine, w0):
    temperatures = [0, 0.6, 1, 1.5]
    params = [SamplingParams(temperature=t, max_tokens=12, top_logprobs=5) for t in temperatures]
    for each, temperature in zip(
        exact_engine.generate([PROMPT] * 4, params), temperatures, strict=True
    ):
        exact = exact_logprobs(w0, PROMPT, each.token_ids, temperature)
        assert each.logprobs == pytest.approx(picked(exact, each.token_ids).tolist(), abs=1e-4)
        assert each.top_ids.tolist() == exact.topk(5).indices.tolist()
        np.testing.assert_allclose(each.top_logprobs, exact.topk(5).values, atol=1e-4)
        if temperature == 0:
            assert each.token_ids == exact.argmax(1).tolist()
        (score,) = exact_engine.logprob(
            [PROMPT], [each.token_ids], temperature=temperature, entropy=True
        )
        assert score.logprobs == each.logprobs
        assert score.entropy == pytest.approx((-exact.exp() * exact).sum(1).tolist(), abs=1e-4)


def test_top_p_modes_and_frequencies(exact_engine, w0):
    def sample(mode, n):
        params = SamplingParams(
            n=n, seed=0, max_tokens=1, temperature=0.7, top_p=0.8, logprob_mode=mode
        )
        return exact_engine.generate([PROMPT], params)

    ranked = exact_logprobs(w0, PROMPT, [0], 0.7)[0].exp().sort(descending=True)
    kept = int((ranked.values.cumsum(0) < 0.8).sum()) + 1
    filtered, raw = sample("filtered", 5000), exact_logprobs(w0, PROMPT, [0])[0]
    for ours, tempered, plain in zip(
        filtered, sample("tempered", 50), sample("raw", 50), strict=False
    ):
        assert ours.token_ids == tempered.token_ids == plain.token_ids
        gap = -math.log(ranked.values[:kept].sum())
        assert ours.logprobs[0] - tempered.logprobs[0] == pytest.approx(gap, abs=1e-4)
        assert plain.logprobs[0] == pytest.approx(raw[plain.token_ids[0]].item(), abs=1e-4)

    counts = Counter((each.token_ids[0], each.logprobs[0]) for each in filtered)
    assert {token for token, _ in counts} == set(ranked.indices[:kept].tolist())
    chances = np.exp([logprob for _, logprob in counts])
    assert chances.sum() == pytest.approx(1, abs=1e-5)
    assert stats.chisquare([*counts.values()], chances / chances.sum() * 5000).pvalue > 1e-3


def test_a_greedy_rollout_is_certain_under_filtered(engine):
    params = SamplingParams(temperature=0, max_tokens=3, logprob_mode="filtered", top_logprobs=2)
    (rollout,) = engine.generate([PROMPT], params)
    assert rollout.logprobs == [0, 0, 0]
    assert rollout.top_logprobs.tolist() == [[0, -math.inf]] * 3


def test_filters_at_their_limits(engine):
    def tokens(**settings):
        return engine.generate([PROMPT], SamplingParams(seed=0, max_tokens=8, **settings))[
            0
        ].token_ids

    greedy = tokens(temperature=0)
    assert greedy == tokens(top_k=1) == tokens(top_p=1e-30) == tokens(min_p=1)
    assert greedy == tokens(temperature=1e-12) != tokens()
    assert tokens() == tokens(top_k=-1) == tokens(top_k=None) == tokens(top_k=10**12)
    (score,) = engine.logprob([PROMPT], [greedy], top_logprobs=VOCAB)
    assert (np.sort(score.top_ids) == np.arange(VOCAB)).all()


def test_samples_differ_and_a_rerun_repeats_them(w0, device):
    def program(engine_seed):
        with open_engine(w0, device, seed=engine_seed, cuda_graphs=False) as engine:
            rollouts = engine.generate([PROMPT], SamplingParams(n=8, max_tokens=12, seed=5))
            rollouts += engine.generate([PROMPT], SamplingParams(n=8, max_tokens=12))
            rollouts += engine.generate([PROMPT] * 8, SamplingParams(max_tokens=12))
            last = rollouts[-1]
            assert trace(
                engine.generate([PROMPT], SamplingParams(max_tokens=12, seed=last.seed))
            ) == trace([last])
            return [tuple(each.token_ids) for each in rollouts]

    first, other = program(0), program(1)
    assert first == program(0)
    assert len(set(first)) == 24
    assert set(first) & set(other) == set(first[:8])


def test_noise_is_independent_across_prompts_seeds_and_indexes(device):
    uniform = tiny_model()
    uniform.lm_head.weight.data.zero_()
    params = [SamplingParams(n=2, seed=seed, max_tokens=10) for seed in (0, 0, 1)]
    with open_engine(uniform, device) as engine:
        rollouts = engine.generate([[1, 2], [2, 1], [1, 2]], params)
    tokens = np.array([each.token_ids for each in rollouts])
    assert (tokens[:, None] == tokens).sum() <= tokens.size + 4
    assert len(np.unique(tokens)) > 45


def test_repeating_a_prompt_seed_and_index_warns(engine):
    with pytest.warns(UserWarning, match="prompts 0 and 2"):
        engine.generate([PROMPT, [1], PROMPT], SamplingParams(seed=0, max_tokens=1))
    with warnings.catch_warnings(action="error"):
        engine.generate([PROMPT] * 2, SamplingParams(seed=0, max_tokens=1, temperature=0))
        engine.generate(
            [PROMPT] * 2, [SamplingParams(seed=0, max_tokens=1, first_sample=k) for k in (0, 1)]
        )


def test_broken_rows_end_in_error_and_harm_no_neighbour(device):
    model, params = tiny_model(), SamplingParams(n=2, seed=0, max_tokens=6, top_k=30)
    healthy = [[5, 6, 7], [10] * 70]
    model.lm_head.weight.data[:3] = 0  # Keeps the bad ids out of the top 30.
    model.model.embed_tokens.weight.data[1] = torch.nan
    model.model.embed_tokens.weight.data[2] = torch.inf
    all_masked = SamplingParams(stop_token_ids=range(VOCAB), min_tokens=1)
    with open_engine(model, device) as engine:
        expected = trace(engine.generate(healthy, params))
        rollouts = engine.generate(
            [[5, 1], [10] * 69 + [2], [9], *healthy], [params] * 2 + [all_masked] + [params] * 2
        )
    for each in rollouts[:5]:
        assert (each.finish_reason, each.token_ids, each.logprobs) == ("error", [], [])
        assert "NaN" in each.error
    assert trace(rollouts[5:]) == expected


def test_results_are_in_order_and_pad_into_a_batch(engine):
    params = [SamplingParams(n=2, first_sample=3, max_tokens=2), SamplingParams(max_tokens=3)]
    rollouts = engine.generate([[4], [5, 6]], params)
    assert [(each.prompt_index, each.sample_index) for each in rollouts] == [(0, 3), (0, 4), (1, 0)]
    batch, first = to_batch(rollouts, pad_id=9), rollouts[0]
    assert batch.input_ids[0].tolist() == [4, *first.token_ids, 9, 9]
    assert batch.attention_mask.tolist() == [[1, 1, 1, 0, 0]] * 2 + [[1] * 5]
    assert batch.logprobs[0].tolist() == [0, *first.logprobs, 0, 0]
    assert batch.logprobs[batch.completion_mask].tolist() == [
        p for r in rollouts for p in r.logprobs
    ]
    assert batch.versions[2].tolist() == [-1, -1, 0, 0, 0]
    assert to_batch([], 0).input_ids.shape == (0, 0)
