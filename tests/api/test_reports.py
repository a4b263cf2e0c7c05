"""What is reported beside a token's own logprob, and the masks that the trainer shares."""

import copy
import math
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout import ModelError, RequestError, SamplingParams, train
from tests.tiny import VOCAB, exact_logprobs, open_engine, random_ids, tiny_model, trace

PROMPT = random_ids(20)


def trained_bits(model, rollouts, **options):
    ids = [each.prompt_ids for each in rollouts], [each.token_ids for each in rollouts]
    return [each.tolist() for each in train.logprob(model, *ids, **options)]


def test_chosen_ids_come_in_the_callers_order_with_scorings_bits(w0, device):
    chosen = [[271, 0, 9, 9], [], [5], list(range(100, 0, -1))]
    params = [
        SamplingParams(seed=k, max_tokens=9, temperature=0.7, logprob_token_ids=ids, top_logprobs=k)
        for k, ids in enumerate(chosen)
    ]
    with open_engine(w0, device, dtype="float32", max_step_tokens=7) as engine:
        rollouts = engine.generate([PROMPT] * 4, params)
        (wider,) = engine.generate([PROMPT], replace(params[1], logprob_token_ids=[1, 2]))
        assert replace(rollouts[1], prompt_index=0) != wider
        assert rollouts.pop(1).chosen_logprobs is None
        for each, ids in zip(rollouts, filter(None, chosen), strict=True):
            exact = exact_logprobs(w0, PROMPT, each.token_ids, 0.7)
            np.testing.assert_allclose(each.chosen_logprobs, exact[:, ids], atol=1e-4)
            (score,) = engine.logprob(
                [PROMPT], [each.token_ids], temperature=0.7, top_logprobs=100,
                logprob_token_ids=torch.tensor(ids),
            )  # fmt: skip
            assert np.array_equal(score.chosen_logprobs, each.chosen_logprobs)
            assert score.top_ids.tolist() == exact.topk(100).indices.tolist()
            np.testing.assert_allclose(score.top_logprobs, exact.topk(100).values, atol=1e-4)
        (empty,) = engine.logprob([PROMPT], [[]], logprob_token_ids=[1, 2])
        assert empty.chosen_logprobs.shape == (0, 2)


MASKED = [
    {"top_k": 3},
    {"top_p": 0.9},
    {"top_p": 0.3, "top_k": 50},
    {"min_p": 0.2},
    {},
    {"min_tokens": 4, "stop_token_ids": range(0, VOCAB, 2), "top_k": 200},
    {"logit_bias": dict.fromkeys(range(VOCAB - 5), -math.inf), "top_k": 9},
]


@pytest.mark.parametrize("temperature", [0, 0.6, 1])
def test_the_trainer_reproduces_filtered_logprobs_from_the_mask(device, temperature):
    model = train.align(tiny_model().to(device))
    shown = {"logprob_mode": "filtered", "logprob_token_ids": range(VOCAB), "return_mask": True}
    params = [
        SamplingParams(seed=k, max_tokens=50, temperature=temperature, **shown, **each)
        for k, each in enumerate(MASKED)
    ]
    with open_engine(model, device) as engine:
        rollouts = engine.generate([PROMPT] * len(params), params)
        (tempered,) = engine.generate([PROMPT], replace(params[1], logprob_mode="tempered"))
    assert tempered.mask == rollouts[1].mask
    for each in rollouts:
        possible = [np.flatnonzero(line > -np.inf).tolist() for line in each.chosen_logprobs]
        assert [ids.tolist() for ids in each.mask] == possible
    masks = [each.mask for each in rollouts]
    for given in (masks, [[ids.tolist() for ids in mask] for mask in masks]):
        bits = trained_bits(model, rollouts, temperature=temperature, masks=given)
        assert bits == [each.logprobs for each in rollouts]


def test_a_mask_has_no_cap_and_takes_the_smaller_form(device):
    with open_engine(tiny_model(vocab_size=5000), device) as engine:
        params = [SamplingParams(max_tokens=10, top_k=k, return_mask=True) for k in (4, 4000)]
        few, many = (each.mask for each in engine.generate([PROMPT] * 2, params))
    assert [len(ids) for ids in few] + [len(ids) for ids in many] == [4] * 10 + [4000] * 10
    assert few.nbytes < 10 * 30
    assert many.nbytes < 10 * (5000 / 8 + 16)
    assert pickle.loads(pickle.dumps(many)) == many != few
    assert [ids.tolist() for ids in many[-3::2]] == [many[7].tolist(), many[-1].tolist()]


def test_masked_gradients_are_those_of_a_masked_softmax(w0):
    completion, kept = [3, 4, 5], [[3, 8], None, list(range(100))]
    ours, theirs = train.align(copy.deepcopy(w0), vocab_limit=260), copy.deepcopy(w0)
    (logprobs,), (entropy,) = train.logprob(
        ours, [PROMPT], [completion], masks=[kept], entropy=True
    )
    (logprobs.sum() + entropy.sum()).backward()
    logits = theirs(torch.tensor([PROMPT + completion[:-1]])).logits[0, -3:]
    for line, token, ids in zip(logits, completion, kept, strict=True):
        ids = ids or list(range(260))
        exact = line[ids].log_softmax(0)
        (exact[ids.index(token)] - (exact.exp() * exact).sum()).backward(retain_graph=True)
    for first, second in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert (first.grad - second.grad).norm() < 1e-4 * second.grad.norm()


@pytest.mark.parametrize(
    ("masks", "cause"),
    [
        ([], "1 completions but 0 masks"),
        ([[[3]]], "each of its 2 tokens"),
        ([[[3], [5]]], "token 4 at index 1"),
        ([[list(range(4, 99)), None]], "token 3 at index 0"),
        ([[[3], []]], "keeps no id"),
        ([[[3], [4, VOCAB]]], f"id {VOCAB}"),
        ([[3, 4]], "flat list"),
    ],
)
def test_a_mask_that_does_not_fit_is_refused(masks, cause):
    with pytest.raises(RequestError, match=cause):
        train.logprob(train.align(tiny_model()), [PROMPT], [[3, 4]], masks=masks)


def test_a_mask_that_cannot_explain_the_logprobs_warns():
    with pytest.warns(UserWarning, match="no mask records"):
        SamplingParams(return_mask=True, logprob_mode="filtered", presence_penalty=1)


def test_sampling_scoring_and_training_share_the_vocab_limit(device):
    model = train.align(tiny_model().to(device), vocab_limit=100)
    params = SamplingParams(n=8, seed=0, max_tokens=20, top_logprobs=2)
    with open_engine(model, device, vocab_limit=100) as engine, open_engine(model, device) as plain:
        rollouts = engine.generate([PROMPT], params)
        assert trace(plain.generate([PROMPT], params)) != trace(rollouts)
        scores = engine.logprob([PROMPT] * 9, [*(each.token_ids for each in rollouts), [100]])
        (whole,) = engine.logprob([PROMPT], [[1]], logprob_token_ids=range(100), entropy=True)
        assert engine.fingerprint == f"{plain.fingerprint}; vocab_limit 100"
    assert max(max(each.token_ids) for each in rollouts) < 100
    assert scores.pop().logprobs == [-math.inf]
    assert [s.logprobs for s in scores] == [r.logprobs for r in rollouts]
    assert trained_bits(model, rollouts) == [each.logprobs for each in rollouts]
    assert np.exp(whole.chosen_logprobs).sum() == pytest.approx(1, abs=1e-5)
    assert 0 < whole.entropy[0] < math.log(100)
    logits = model(torch.tensor([PROMPT], device=device)).logits
    assert logits.isinf().all(1)[0].tolist() == [False] * 100 + [True] * (VOCAB - 100)
    for refused in (
        lambda: open_engine(model, vocab_limit=999),
        lambda: train.align(model, vocab_limit=0),
    ):
        with pytest.raises(ModelError, match="vocab_limit"):
            refused()
