"""No drafter, good or bad, changes a bit."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from rollout import ModelError, SamplingParams
from rollout.engine.execution.step_output import StepOutput
from tests.api.test_grammar import SCHEMA
from tests.drafters import Oracle, fixed_costs, open_speculating
from tests.tiny import (
    EOS,
    SMOL,
    VOCAB,
    advance,
    open_engine,
    random_ids,
    scripted_model,
    slow,
    tiny_model,
    tiny_tokenizer,
    trace,
)

SETTINGS = [
    {"ignore_eos": True, "max_tokens": 150},
    {"temperature": 0, "top_logprobs": 2},
    {"temperature": 0.6, "top_p": 0.9, "return_mask": True, "logprob_mode": "filtered"},
    {"stop_token_ids": range(0, VOCAB, 9), "min_tokens": 11},
    {"stop": ["a", "e", "s>", "1"], "min_tokens": 3, "logprob_token_ids": [4, 2]},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "logit_bias": {7: 7, 8: 7}},
    {"json_schema": SCHEMA, "presence_penalty": 0.3, "return_mask": True},
    {"regex": "(an|[0-9]){5,30}", "top_k": 8},
    {"thinking_budget": 9, "thinking_tokens": (7, 8), "logit_bias": {7: 5}},
    {"thinking_budget": 5, "thinking_tokens": (None, 8), "choices": ["yes please", "no thanks"]},
    {"max_tokens": 2},
]
PROMPTS = [random_ids(length) for length in (450, 1, 60, 63, 64, 120, 5, 126, 30, 7, 500)]
PARAMS = [
    SamplingParams(**{"n": 2, "seed": k, "max_tokens": 70} | each)
    for k, each in enumerate(SETTINGS)
]


def perturbed(model, size):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for each in model.parameters():
        each.data *= 1 + size * torch.randn(each.shape, generator=generator)
    return model


def resized(model, vocab_size):
    model = copy.deepcopy(model)
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    for each in (model.lm_head, model.model.embed_tokens):
        each.weight.data[VOCAB:] = 1
    return model


@pytest.fixture(scope="module")
def plain(w0, device):
    options = {"max_running": 1, "prefix_cache": False, "cuda_graphs": False}
    with open_engine(w0, device, tokenizer=tiny_tokenizer(), **options) as engine:
        return engine.generate(PROMPTS, PARAMS)


DRAFTERS = {  # Each with the least and the most of its drafts that should be accepted.
    "right": (lambda w0, plain: Oracle(plain), 0.8, 1),
    "often wrong": (lambda w0, plain: Oracle(plain, 0.3), 0.1, 0.7),
    "random": (lambda w0, plain: Oracle(), 0, 0.02),
    "stops and thoughts": (lambda w0, plain: Oracle(plain, 0.3, [EOS, 0, 7, 8, 259]), 0.1, 0.7),
    "another model": (lambda w0, plain: tiny_model(1, "llama", head_dim=32), 0.01, 0.3),
    "suffix": (lambda w0, plain: "suffix", 0.01, 1),
    "similar model": (lambda w0, plain: perturbed(w0, 0.03), 0.1, 0.9),
    "smaller vocabulary": (lambda w0, plain: resized(w0, 200), 0.03, 0.5),
    "larger vocabulary": (lambda w0, plain: resized(w0, 400), 0.2, 1),
}
USUAL = [("often wrong", True)]
USUAL += [(name, False) for name in ("right", "stops and thoughts", "suffix", "larger vocabulary")]


@pytest.mark.parametrize(
    ("name", "is_tight"),
    [
        (pytest.param if (name, is_tight) in USUAL else slow)(name, is_tight)
        for name in DRAFTERS
        for is_tight in (False, True)
    ],
)
def test_output_is_the_same_with_any_drafter(w0, device, plain, name, is_tight, monkeypatch):
    options = {"kv_tokens": 704, "max_step_tokens": 40, "max_running": 8} if is_tight else {}
    monkeypatch.setattr(StepOutput, "is_ready", lambda self: False)  # A step stays in flight.
    make, least, most = DRAFTERS[name]
    drafter, tokenizer = make(w0, plain), tiny_tokenizer()
    with open_speculating(w0, device, drafter, tokenizer=tokenizer, **options) as engine:
        assert engine.generate(PROMPTS, PARAMS) == plain
        stats = engine.stats()
        later = [each.prompt_ids + each.token_ids for each in plain[:2]]  # From the cached pages.
        assert trace(engine.generate(later, PARAMS[1])) == trace(
            fresh(w0, device, later, PARAMS[1])
        )
    assert least <= stats["accepted_tokens"] / stats["drafted_tokens"] <= most
    assert stats["generated_tokens"] == sum(len(each.token_ids) for each in plain)
    assert stats["kv_tokens_used"] == 0
    assert bool(stats["preemptions"]) == bool(options)


def fresh(model, device, prompts, params):
    with open_engine(model, device, tokenizer=tiny_tokenizer(), cuda_graphs=False) as engine:
        return engine.generate(prompts, params)


def test_steering_is_the_same_when_steps_overlap(w0, device, plain, monkeypatch):
    monkeypatch.setattr(StepOutput, "is_ready", lambda self: False)
    with open_engine(w0, device, tokenizer=tiny_tokenizer(), kv_tokens=704) as engine:
        assert engine.generate(PROMPTS, PARAMS) == plain
        assert engine.stats()["preemptions"] > 0


@pytest.mark.parametrize("name", ["often wrong", "similar model"])
def test_preempted_after_every_few_steps(w0, device, plain, name):
    def preempt_all(core):
        for job in core.scheduler.running:
            core.scheduler.preempt(job)

    drafter = DRAFTERS[name][0](w0, plain)
    with open_speculating(w0, device, drafter, tokenizer=tiny_tokenizer()) as engine:
        engine.pause()
        requests = [engine.submit(*each) for each in zip(PROMPTS, PARAMS, strict=True)]
        while not all(each.done() for each in requests):
            advance(engine, 5)
            engine._loop.call(preempt_all)
        assert engine.stats()["accepted_tokens"] > 100
    assert [each for r in requests for each in r.result()] == [
        replace(each, prompt_index=0) for each in plain
    ]


@pytest.mark.parametrize("level", [1, 2])
def test_a_draft_model_goes_through_an_update_and_a_sleep_in_flight(w0, device, level):
    newer, params = perturbed(w0, 0.02), SamplingParams(seed=0, max_tokens=120, ignore_eos=True)
    with open_speculating(w0, device, w0, tokenizer=tiny_tokenizer()) as engine:
        engine.pause()
        request = engine.submit(PROMPTS[2], params)
        advance(engine, 3)
        engine.sleep(level)
        engine.wake()
        engine.update_weights(newer)
        before = engine.stats()["accepted_tokens"]
        engine.resume()
        (rollout,) = request.result()
        assert engine.stats()["accepted_tokens"] - before > 40
        assert [t for delta in request.stream() for t in delta.token_ids] == rollout.token_ids
    cut = rollout.versions.count(0)
    (old,) = fresh(w0, device, [PROMPTS[2]], replace(params, max_tokens=cut))
    (new,) = fresh(
        newer, device, [PROMPTS[2] + old.token_ids], replace(params, max_tokens=120 - cut)
    )
    assert cut > 3
    assert trace([rollout]) == [(old.token_ids + new.token_ids, old.logprobs + new.logprobs)]


def test_the_policy_as_its_own_draft_is_never_wrong_at_any_temperature(w0, device):
    """So the draft has the sampler's noise, and its KV is right through sharing and catching up."""
    prompts = [random_ids(700)[:length] for length in (700, 650, 128, 3)]
    params = [
        SamplingParams(n=3, seed=k, max_tokens=60 + 20 * k, temperature=t, top_k=40)
        for k, t in enumerate((1, 1.5, 0, 0.7))
    ]
    with open_speculating(w0, device, w0, max_running=8, max_step_tokens=100) as engine:
        engine.generate(prompts, params)
        stats = engine.stats()
    assert stats["accepted_tokens"] == stats["drafted_tokens"] > 0.6 * stats["generated_tokens"]


def test_a_broken_draft_or_policy_harms_no_other_token(device):
    model, params = (
        scripted_model({1: 2, 2: 3, 3: 4, 4: 5, 6: 7, 7: 6}),
        SamplingParams(max_tokens=9, seed=0),
    )
    model.model.embed_tokens.weight.data[4] = torch.nan
    expected = fresh(model, device, [[1], [6]], params)
    assert [each.finish_reason for each in expected] == ["error", "length"]
    for drafter in (Oracle(expected), Oracle(expected, 0.5, [4]), model):
        with open_speculating(model, device, drafter, tokenizer=tiny_tokenizer()) as engine:
            assert engine.generate([[1], [6]], params) == expected


def test_it_drafts_for_a_few_sure_rows_and_not_for_a_full_batch(device):
    cycle = scripted_model({token: (token + 1) % 20 for token in range(20)})
    prompt, params = [*range(20)] * 2, SamplingParams(temperature=0, max_tokens=80)
    with fixed_costs(), open_engine(cycle, device, speculation="suffix", max_running=64) as engine:
        full = engine.generate([prompt], replace(params, n=64))
        assert engine.stats()["drafted_tokens"] == 0
        assert steps_of(engine, [prompt], params) < 25
        assert trace(engine.generate([prompt], params)) == trace(full[:1])


def steps_of(engine, prompts, params):
    before = engine.stats()["steps"]
    engine.generate(prompts, params)
    return engine.stats()["steps"] - before


def test_the_suffix_drafter_learns_from_each_source(w0, device):
    params = SamplingParams(seed=0, max_tokens=90)
    with open_speculating(w0, device, max_running=1) as engine:
        assert steps_of(engine, [[1, 2, 3]], params) > 80
        assert steps_of(engine, [[1, 2, 3]], params) < 15  # An earlier rollout.
        greedy = SamplingParams(n=3, temperature=0, max_tokens=90, presence_penalty=99)
        assert steps_of(engine, [[4, 5]], greedy) < 90 + 2 * 15  # Siblings.
    cycle = scripted_model({token: (token + 1) % 100 for token in range(100)})
    with open_speculating(cycle, device) as engine:
        assert steps_of(engine, [[*range(100), 0]], params) < 15  # The prompt.
        assert steps_of(engine, [[0]], replace(params, max_tokens=400)) < 100 + 60  # The output.


def test_a_bad_draft_model_is_refused(w0, tmp_path):
    other = tiny_tokenizer()
    tiny_model().save_pretrained(tmp_path)
    other.save_pretrained(tmp_path)
    path = tmp_path / "tokenizer.json"
    text = (
        path.read_text().replace('"A":', '"?!":').replace('"B":', '"A":').replace('"?!":', '"B":')
    )
    path.write_text(text)
    for speculation, cause in (
        (True, "not bool"),
        ("./ngram", "not a folder"),
        (tmp_path, "at id"),
    ):
        with pytest.raises(ModelError, match=f"speculation.*{cause}"):
            open_engine(w0, tokenizer=tiny_tokenizer(), speculation=speculation)


@pytest.mark.hub
def test_grammars_on_a_real_tokenizer_forget_every_wrong_draft(device):
    """Here llguidance forces tokens, and there are special and padded ids to draft."""
    model, tokenizer = tiny_model(vocab_size=49_200), AutoTokenizer.from_pretrained(SMOL)
    params = [
        SamplingParams(n=3, seed=0, max_tokens=40, json_schema=SCHEMA, return_mask=True),
        SamplingParams(
            n=3,
            seed=1,
            max_tokens=40,
            regex="The answer is [0-9]+(, or more)?",
            stop_token_ids=[5],
            ignore_eos=True,
            logit_bias={5: 2},
            return_mask=True,
        ),
    ]
    with open_engine(model, device, tokenizer=tokenizer, cuda_graphs=False) as engine:
        expected = engine.generate([[1], [2]], params)
    assert "error" not in {each.finish_reason for each in expected}
    wrong = [0, 1, 2, 5, 49_199, *tokenizer.encode('{"name": "a", "age": 12} The answer, or more')]
    with open_speculating(
        model, device, Oracle(expected, 0.3, wrong), tokenizer=tokenizer
    ) as engine:
        assert engine.generate([[1], [2]], params) == expected
        assert engine.stats()["accepted_tokens"] > 20
