"""Constrained output parses, from a model that knows no language at all."""

import json
import re
from dataclasses import replace

import jsonschema
import pytest

from rollout import RequestError, SamplingParams, train
from rollout.sampling import grammar
from tests.drafters import Oracle, open_speculating
from tests.tiny import (
    EOS,
    SMOL,
    open_engine,
    piece_tokenizer,
    random_ids,
    tiny_model,
    tiny_tokenizer,
)

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": -5, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["an", "é", None, True]}, "maxItems": 3},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
REGEX = r"(an|[0-9]{2,4}|</s>!){1,6}[.é世]"
CHOICES = ["a", "an", 'say "so"\n', "世界 😀", "a|b.*"]
GRAMMARS = {"json_schema": SCHEMA, "regex": REGEX, "choices": CHOICES}


def assert_parses(name, text):
    if name == "json_schema":
        jsonschema.validate(json.loads(text), SCHEMA)
    else:
        assert re.fullmatch(REGEX, text) if name == "regex" else text in CHOICES


@pytest.fixture(scope="module")
def engine(w0, device):
    with open_engine(w0, device, tokenizer=tiny_tokenizer()) as engine:
        yield engine


@pytest.mark.parametrize("name", GRAMMARS)
@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 3, "top_k": 4, "repetition_penalty": 2, "top_p": 0.9}], ids=str
)
def test_every_output_parses(engine, name, settings):
    params = SamplingParams(n=60, seed=0, max_tokens=400, **{name: GRAMMARS[name]}, **settings)
    rollouts = engine.generate("hello", params)
    for each in rollouts:
        assert (each.finish_reason, each.token_ids[-1]) == ("stop", EOS)
        assert_parses(name, each.text)
    assert len({each.text for each in rollouts}) > 2
    (alone,) = engine.generate("hello", replace(params, n=1, first_sample=59))
    assert alone == rollouts[59]


def test_the_trainer_has_both_kinds_of_logprob(device):
    model = train.align(tiny_model().to(device))
    params = SamplingParams(n=4, seed=0, json_schema=SCHEMA, top_p=0.95, return_mask=True)
    with open_engine(model, device, tokenizer=tiny_tokenizer()) as engine:
        for mode in ("tempered", "filtered"):
            rollouts = engine.generate("x", replace(params, logprob_mode=mode))
            ids = [each.prompt_ids for each in rollouts], [each.token_ids for each in rollouts]
            masks = [each.mask for each in rollouts] if mode == "filtered" else None
            logprobs = train.logprob(model, *ids, masks=masks)
            assert [each.tolist() for each in logprobs] == [each.logprobs for each in rollouts]


def test_a_stop_id_comes_only_where_the_text_is_whole(engine):
    (stop,) = engine.tokenizer.encode("7", add_special_tokens=False)
    params = SamplingParams(n=40, regex="[0-9]{9}", stop_token_ids=[stop], ignore_eos=True)
    assert all(re.fullmatch("[0-689]{9}7", each.text) for each in engine.generate("x", params))


@pytest.mark.parametrize("prompt", [[5], [5, 258]])
def test_with_a_thinking_budget_it_binds_the_answer(engine, prompt):
    params = SamplingParams(
        n=40, seed=0, regex="</[0-9]", thinking_budget=6, thinking_tokens=(258, 259),
        logit_bias={EOS: 9},
    )  # fmt: skip
    rollouts = engine.generate([prompt], params)
    for each in rollouts:
        ids = prompt[1:] + each.token_ids
        answer = ids[ids.index(259) + 1 :] if ids[0] == 258 else ids
        assert re.fullmatch("</[0-9]<e>", engine.tokenizer.decode(answer))
    assert any(any(each.forced) for each in rollouts)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": r"(?<=a)b"}, "regex cannot be used"),
        ({"json_schema": {"type": "thing"}}, "json_schema cannot be used"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "(?i)unsatisfiable"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#/$defs/missing"}}, "json_schema cannot be used"),
        ({"choices": ["a"], "ignore_eos": True}, "stop id"),
    ],
)
def test_a_bad_grammar_fails_its_own_request_at_submission(engine, settings, cause):
    params = SamplingParams(seed=0, choices=CHOICES)
    good = engine.submit("x", params)
    with pytest.raises(RequestError, match=cause):
        engine.submit("x", SamplingParams(**settings))
    assert good.result() == engine.generate("x", params)


def test_a_schema_may_be_text_or_a_class():
    class Model:
        @classmethod
        def model_json_schema(cls):
            return SCHEMA

    assert len({SamplingParams(json_schema=s) for s in (SCHEMA, json.dumps(SCHEMA), Model)}) == 1


def test_what_is_missing_is_named(w0, monkeypatch):
    with open_engine(w0) as engine:
        with pytest.raises(RequestError, match="regex needs a tokenizer"):
            engine.submit(random_ids(3), SamplingParams(regex="a"))
        monkeypatch.setattr(grammar, "find_spec", lambda name: None)
        with pytest.raises(RequestError, match=r"rollout-engine\[grammar\]"):
            engine.submit(random_ids(3), SamplingParams(regex="a"))


@pytest.mark.hub
def test_on_a_real_model_and_tokenizer(device):
    chat = [{"role": "user", "content": "Describe a person."}]
    params = [
        SamplingParams(n=4, seed=k, max_tokens=80, **{name: GRAMMARS[name]})
        for k, name in enumerate(GRAMMARS)
    ]
    with open_engine(SMOL, device) as engine:
        rollouts = [each for each in engine.generate([chat] * 3, params) if each.stop_reason]
    assert {each.prompt_index for each in rollouts} == {0, 1, 2}
    for each in rollouts:
        assert_parses([*GRAMMARS][each.prompt_index], each.text)


def with_tags(special=()):
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


@pytest.mark.parametrize(
    ("head", "options", "tag"),
    [(272, {}, 262), (262, {}, None), (256, {}, None), (272, {"vocab_limit": 262}, None)],
    ids=["padded head", "short head", "head without an end id", "vocab_limit"],
)
def test_a_grammar_spells_added_tokens_whatever_the_heads_size(head, options, tag):
    patterns = ["<think>[a-z]{3}</think>[0-9]", "a<e>b<image>", "(<think>|<s>|x){3}"]
    params = [
        SamplingParams(n=6, seed=0, max_tokens=60, regex=each, stop_token_ids=[0])
        for each in patterns
    ]
    tokenizer = with_tags(["<image>"])
    with open_engine(tiny_model(vocab_size=head), tokenizer=tokenizer, **options) as engine:
        rollouts = engine.generate([[1], [2], [3]], params)
    for each in rollouts:
        assert re.fullmatch(patterns[each.prompt_index] + "!?", each.text)  # Id 0 is "!".
        assert each.finish_reason == "stop"
    assert rollouts[0].token_ids[0] == (tag or tokenizer.convert_tokens_to_ids("<"))


def test_any_character_may_be_in_a_choice(engine):
    odd = [*map(chr, range(0xA2)), "\\u0041", "\u2028", "\ufeff", "\U0010ffff", "😀", "//", "<e>"]
    params = [SamplingParams(choices=[f"{each}."], seed=k) for k, each in enumerate(odd)]
    assert [each.text for each in engine.generate(["x"] * len(odd), params)] == [
        f"{each}." for each in odd
    ]


def test_a_sentencepiece_text_has_the_spaces_of_its_grammar(w0):
    with open_engine(w0, tokenizer=piece_tokenizer()) as engine:
        for choice in (" Paris now.", "Paris"):
            assert engine.generate("a", SamplingParams(choices=[choice]))[0].text == choice


WIDE = {"type": "object", "properties": {f"p{i}": {"type": "integer"} for i in range(700)}}
SOMETIMES_TOO_WIDE = {
    "type": "object",
    "properties": {"answer": {"anyOf": [{"type": "boolean"}, WIDE]}},
    "required": ["answer"],
    "additionalProperties": False,
}


def test_an_error_names_the_grammar_and_no_draft_or_preemption_moves_it(w0, device, engine):
    into_the_wide = engine.tokenizer.encode("{", add_special_tokens=False)
    params = SamplingParams(
        n=16, seed=0, max_tokens=30, temperature=9, json_schema=SOMETIMES_TOO_WIDE
    )
    wanted = engine.generate(["a" * 55], params)
    assert {each.finish_reason for each in wanted} == {"stop", "error"}
    assert {each.error.partition(" items")[0][:-5] for each in wanted if each.error} == {
        "json_schema could not be followed: Parser Error: Current row has"
    }
    drafter, options = Oracle(wanted, 0.3, into_the_wide), {"kv_tokens": 320}
    with open_speculating(w0, device, drafter, tokenizer=tiny_tokenizer(), **options) as other:
        assert other.generate(["a" * 55], params) == wanted
        assert min(other.stats()[name] for name in ("accepted_tokens", "preemptions")) > 0


def test_every_matcher_gets_the_calls_that_it_would_get_alone(w0, monkeypatch):
    """How much work a mask takes depends on the calls before, and llguidance limits that work."""

    class Logged:
        def __init__(self, matcher, calls):
            self.matcher, self.calls = matcher, calls

        def __getattr__(self, name):
            if name in ("compute_bitmask", "consume_token", "rollback", "try_consume_tokens"):
                self.calls.append(name)
            return getattr(self.matcher, name)

        def deep_copy(self):
            return Logged(self.matcher.deep_copy(), list(self.calls))

    def logged_masks(self, matchers):
        for each in matchers:
            histories.append(each.calls.copy())
            each.calls.append("compute_bitmask")
        return masks(self, [each.matcher for each in matchers])

    histories, start, masks = [], grammar.Grammar.start, grammar.Grammar.masks
    monkeypatch.setattr(grammar.Grammar, "start", lambda self: Logged(start(self), []))
    monkeypatch.setattr(grammar.Grammar, "masks", logged_masks)
    params = SamplingParams(n=8, seed=0, regex="[ab]{40}")
    with open_speculating(w0, "cpu", tokenizer=tiny_tokenizer(), kv_tokens=320) as engine:
        engine.generate(["a" * 55], params)
        assert min(engine.stats()[name] for name in ("accepted_tokens", "preemptions")) > 0
    for calls in histories:
        assert calls == ["compute_bitmask", "consume_token"] * (len(calls) // 2)


def test_a_stop_id_that_the_grammar_needs_is_named(engine):
    (stop,) = engine.tokenizer.encode("7", add_special_tokens=False)
    (rollout,) = engine.generate("x", SamplingParams(regex="17", stop_token_ids=[stop]))
    assert rollout.error == "regex needs a stop id or the opening thinking token within its text"
