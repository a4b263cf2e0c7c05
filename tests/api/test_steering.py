"""Biases, penalties and filters against transformers' processors, and the thinking budget."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf

from rollout import RequestError, SamplingParams, to_batch
from tests.tiny import VOCAB, open_engine, random_ids, scripted_model, tiny_tokenizer, trace

PROMPT = random_ids(40)
OPEN, CLOSE = 258, 259  # "</" and "an" to the tiny tokenizer.


@pytest.fixture(scope="module")
def exact_engine(w0, device):
    with open_engine(w0, device, dtype="float32") as engine:
        yield engine


def reference(model, params, output):
    """The logprobs that the next token is drawn with. transformers has no presence or frequency
    penalty, so those follow OpenAI's formula."""
    ids = torch.tensor([PROMPT + output])
    with torch.no_grad():
        scores = model(ids).logits[:, -1]
    if params.logit_bias:
        biases = {(token,): bias for token, bias in params.logit_bias.items()}
        scores = hf.SequenceBiasLogitsProcessor(biases)(ids, scores)
    scores = hf.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(ids, scores)
    counts = torch.bincount(torch.tensor(output, dtype=torch.int64), minlength=VOCAB)
    scores = scores - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    stops = list(params.stop_token_ids) or [0]
    for processor in (
        hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), params.min_tokens, stops),
        hf.TemperatureLogitsWarper(params.temperature),
        hf.TopKLogitsWarper(params.top_k or VOCAB),
        hf.TopPLogitsWarper(params.top_p),
        hf.MinPLogitsWarper(params.min_p),
    ):
        scores = processor(ids, scores)
    return scores[0].log_softmax(0)


SETTINGS = [
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.4, "temperature": 0.7},
    {"presence_penalty": -3},
    {"frequency_penalty": 0.8, "logit_bias": {7: 9.0, 9: 9.0}},
    {"logit_bias": {3: 2.5, 4: -math.inf, 271: -1.0}},
    {"top_k": 30, "top_p": 0.8, "min_p": 0.1, "temperature": 1.3},
    {
        "repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": -0.7,
        "logit_bias": {PROMPT[0]: 4.0, 11: 5.0}, "top_k": 40, "top_p": 0.9, "temperature": 0.8,
        "min_tokens": 20, "stop_token_ids": [11],
    },
]  # fmt: skip


def test_every_distribution_is_that_of_transformers_processors(exact_engine, w0):
    shown = {"logprob_mode": "filtered", "logprob_token_ids": range(VOCAB)}
    params = [SamplingParams(seed=k, max_tokens=24, **shown, **s) for k, s in enumerate(SETTINGS)]
    rollouts = exact_engine.generate([PROMPT] * len(params), params)
    for settings, rollout in zip(params, rollouts, strict=True):
        for nth, ours in enumerate(rollout.chosen_logprobs):
            theirs = reference(w0, settings, rollout.token_ids[:nth])
            np.testing.assert_allclose(ours, theirs, atol=2e-4)
        assert trace(exact_engine.generate([PROMPT], settings)) == trace([rollout])
    assert max(np.bincount(rollouts[3].token_ids)) > 2


def test_greedy_with_a_penalty_equals_transformers_generate(exact_engine, w0):
    params = SamplingParams(temperature=0, max_tokens=40, repetition_penalty=1.5)
    theirs = w0.generate(
        torch.tensor([PROMPT]), do_sample=False, max_new_tokens=40, repetition_penalty=1.5
    )
    ours, plain = exact_engine.generate(
        [PROMPT] * 2, [params, replace(params, repetition_penalty=1)]
    )
    assert ours.token_ids == theirs[0, len(PROMPT) :].tolist() != plain.token_ids


def test_tempered_logprobs_stay_those_of_the_policy(engine):
    params = SamplingParams(max_tokens=30, **SETTINGS[-1])
    (rollout,) = engine.generate([PROMPT], params)
    (score,) = engine.logprob([PROMPT], [rollout.token_ids], temperature=params.temperature)
    assert score.logprobs == rollout.logprobs


def test_a_bias_is_copied_and_banning_every_id_ends_in_an_error(engine):
    bias = {"5": 100}
    params = SamplingParams(max_tokens=3, logit_bias=bias)
    bias["5"] = -100
    banned = SamplingParams(logit_bias=dict.fromkeys(range(VOCAB), -math.inf), top_p=0.9)
    kept, broken = engine.generate([PROMPT] * 2, [params, banned])
    assert (kept.token_ids, broken.token_ids, broken.finish_reason) == ([5, 5, 5], [], "error")
    assert hash(params) == hash(replace(params))


@pytest.fixture(scope="module")
def thinker(device):
    """After 1 it opens its reasoning and never ends it. After 2 it reasons for one token."""
    script = {1: OPEN, OPEN: 10, 10: 11, 11: 10, CLOSE: 20, 20: 21, 21: 20, 2: 3, 3: CLOSE}
    with open_engine(scripted_model(script), device, tokenizer=tiny_tokenizer()) as engine:
        yield engine


@pytest.mark.parametrize(
    ("prompt", "budget", "tokens", "output", "forced"),
    [
        ([1], 3, (OPEN, CLOSE), [OPEN, 10, 11, 10, CLOSE, 20, 21], [4]),
        ([1], 0, (OPEN, CLOSE), [OPEN, CLOSE, 20, 21, 20, 21, 20], [1]),
        ([5, OPEN, 10], 3, (OPEN, CLOSE), [11, 10, CLOSE, 20, 21, 20, 21], [2]),
        ([OPEN, 7, 7, 7, 10], 2, (OPEN, CLOSE), [CLOSE, 20, 21, 20, 21, 20, 21], [0]),
        ([OPEN, 7, CLOSE, 10], 1, (OPEN, CLOSE), [11, 10, 11, 10, 11, 10, 11], []),
        ([OPEN, 2], 5, (OPEN, CLOSE), [3, CLOSE, 20, 21, 20, 21, 20], []),
        ([10], 2, (None, CLOSE), [11, 10, CLOSE, 20, 21, 20, 21], [2]),
    ],
)
def test_the_closing_token_is_forced_at_the_budget(thinker, prompt, budget, tokens, output, forced):
    params = SamplingParams(max_tokens=7, seed=0, thinking_budget=budget, thinking_tokens=tokens)
    (rollout,) = thinker.generate([prompt], params)
    assert rollout.token_ids == output
    assert np.flatnonzero(rollout.forced).tolist() == forced
    assert to_batch([rollout], 0).forced_mask[0].tolist() == [False] * len(prompt) + rollout.forced
    assert thinker.logprob([prompt], [output])[0].logprobs == rollout.logprobs
    assert all(rollout.logprobs[at] < -20 for at in forced)
    if tokens[0] is not None:
        (rest,) = thinker.generate([prompt + output[:2]], replace(params, max_tokens=5))
        assert (rest.token_ids, rest.forced) == (output[2:], rollout.forced[2:])


def test_a_forced_token_is_certain_and_overrides_a_ban(thinker):
    params = SamplingParams(
        max_tokens=3, thinking_budget=1, thinking_tokens=(OPEN, CLOSE), logprob_mode="filtered",
        return_mask=True, logit_bias={CLOSE: -math.inf}, top_k=5,
    )  # fmt: skip
    (rollout,) = thinker.generate([[1]], params)
    assert (rollout.token_ids[2], rollout.logprobs[2]) == (CLOSE, 0)
    assert rollout.mask[2].tolist() == [CLOSE]


def test_thinking_tokens_as_text(thinker):
    params = SamplingParams(max_tokens=2, thinking_budget=0, thinking_tokens=("<s>", "!"))
    assert thinker.generate("x", params)[0].text.startswith("!")
    assert thinker.generate("x", SamplingParams(max_tokens=1))[0].forced is None
    with pytest.raises(RequestError, match="'<think>', which is 7 tokens"):
        thinker.submit([1], SamplingParams(thinking_budget=9))
