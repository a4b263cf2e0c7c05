import json

import numpy as np
import pytest
import torch

from rollout import SamplingParams
from tests.tiny import BOS, EOS, open_engine, scripted_model, tiny_tokenizer

TOKENIZER = tiny_tokenizer()
A, B, C = TOKENIZER.convert_tokens_to_ids(list("abc"))
OPEN, MIDDLE, CLOSE, CLOSE_AND_MORE = range(258, 262)  # "</", "an", "s>" and "s>!"


def greedy(engine, prompt, **settings):
    return engine.generate(
        [prompt], SamplingParams(**{"temperature": 0, "max_tokens": 9} | settings)
    )[0]


def ending(rollout):
    return rollout.token_ids, rollout.finish_reason, rollout.stop_reason


@pytest.fixture(scope="module")
def scripted(device):
    """Writes "ab</ans>ab</ans>..." after "a", and the end id for ever after "c"."""
    script = {A: B, B: OPEN, OPEN: MIDDLE, MIDDLE: CLOSE_AND_MORE, CLOSE_AND_MORE: A}
    model = scripted_model(script | {C: EOS, EOS: EOS})
    with open_engine(model, device, tokenizer=TOKENIZER, max_model_len=40) as engine:
        yield engine


def test_the_model_sees_exactly_the_given_ids(scripted):
    for ids in ([A], [BOS, A], [BOS, BOS, A]):
        for form in (list, tuple, np.array, torch.tensor):
            assert greedy(scripted, form(ids)).prompt_ids == ids
    assert greedy(scripted, "a").prompt_ids == greedy(scripted, "<s>a").prompt_ids == [BOS, A]
    chat = greedy(scripted, [{"role": "user", "content": "hi"}])
    assert TOKENIZER.decode(chat.prompt_ids) == "<s>user:hi;bot:"


@pytest.mark.parametrize("prompt", ["ab", [A, B], np.array([A, B]), [{"role": "u", "content": ""}]])
def test_a_bare_prompt_is_a_batch_of_one(scripted, prompt):
    params = SamplingParams(seed=0, max_tokens=2)
    assert scripted.generate(prompt, params) == scripted.generate([prompt], params)


def test_text_scores_as_its_ids_do(scripted):
    assert scripted.logprob("a", "bc") == scripted.logprob(torch.tensor([[BOS, A]]), [[B, C]])
    assert scripted.logprob(["a"], [[]])[0].logprobs == []
    assert scripted.generate([]) == scripted.logprob([], []) == []


@pytest.mark.parametrize(
    ("in_config", "in_generation", "with_tokenizer", "ends"),
    [
        (3, None, False, {3}),
        (None, [3, 4], False, {3, 4}),
        ([3], 4, True, {3, 4, EOS}),
        (None, None, False, set()),
    ],
)
def test_end_ids_from_every_source(tmp_path, in_config, in_generation, with_tokenizer, ends):
    scripted_model({10: 3, 11: 4, 12: EOS}, eos_token_id=in_config).save_pretrained(tmp_path)
    settings = {"eos_token_id": in_generation, "top_k": 1, "max_new_tokens": 0}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    if with_tokenizer:
        TOKENIZER.save_pretrained(tmp_path)
    with open_engine(tmp_path) as engine:
        for prompt, token in ((10, 3), (11, 4), (12, EOS)):
            last_allowed = greedy(engine, [prompt], max_tokens=1)
            if token in ends:
                assert (
                    ending(last_allowed)
                    == ending(greedy(engine, [prompt]))
                    == ([token], "stop", token)
                )
            else:
                assert ending(last_allowed) == ([token], "length", None)
        assert (greedy(engine, [10]).text is not None) == with_tokenizer


def test_stop_ids_ignore_eos_and_the_length_limit(scripted):
    assert ending(greedy(scripted, [A], stop_token_ids=[OPEN])) == ([B, OPEN], "stop", OPEN)
    assert greedy(scripted, [C]).text == ""
    endless = greedy(scripted, [C], ignore_eos=True, max_tokens=None)
    assert ending(endless) == ([EOS] * 39, "length", None)
    assert len(greedy(scripted, [A] * 39).token_ids) == 1


@pytest.mark.parametrize("stop", ["</ans>!", "</ans>", ["zz", "/ans", "</ans>"]])
def test_a_stop_string_ends_on_the_token_that_completes_it(scripted, stop):
    rollout = greedy(scripted, [A], stop=stop)
    reason = stop if isinstance(stop, str) else "/ans"
    assert ending(rollout) == ([B, OPEN, MIDDLE, CLOSE_AND_MORE], "stop", reason)
    assert rollout.text == "b</ans>!"


def test_a_stop_string_in_the_prompt_does_not_stop(scripted):
    assert greedy(scripted, "cca", stop=["cc", "cab"]).finish_reason == "length"


def test_min_tokens_holds_off_every_stop(scripted):
    rollout = greedy(scripted, [C], min_tokens=5, stop_token_ids=[0])
    assert len(rollout.token_ids) > 5
    assert not {EOS, 0} & set(rollout.token_ids[:5])
    assert scripted.logprob([[C]], [rollout.token_ids])[0].logprobs == rollout.logprobs
    assert rollout.logprobs[0] < -20  # Reported over the whole vocabulary, end id included.
    filtered = greedy(scripted, [C], min_tokens=5, temperature=1, logprob_mode="filtered")
    assert filtered.logprobs[0] == pytest.approx(-np.log(271), abs=1e-4)

    rollout = greedy(scripted, [A], min_tokens=5, stop="b")
    assert (rollout.text, rollout.stop_reason) == ("b</ans>!ab", "b")
