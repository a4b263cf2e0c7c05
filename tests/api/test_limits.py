"""No setting, however odd or large, touches another request."""

import math
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout import RequestError, SamplingParams, limits
from tests.api.test_adapters import adapted
from tests.malformed import JSON, SEEDED
from tests.tiny import VOCAB, open_engine, tiny_model, tiny_tokenizer

NEIGHBOUR = [5, 6], SamplingParams(seed=0, max_tokens=6, top_logprobs=1, min_tokens=2, stop="zz")
ODD = [
    0, 1, -1, 7, VOCAB - 1, VOCAB, 2**31 - 1, 2**31, 2**32, 2**63, -(2**63) - 1, 2**1000, 10**5000,
    0.5, -0.0, 1e-20, 1e-45, 1e9, 1e20, 1e39, math.inf, -math.inf, math.nan, True, False, None,
    "", "a", "\0", "\ud83d", "<e>", "a" * 4096, "raw", "filtered", "(a|b)*", "{}", b"a", object(),
    np.float16(0.5), np.uint64(2**63), np.str_("a"), np.array(3), np.arange(3), np.zeros((2, 2)),
    torch.tensor(2), torch.tensor([1, 2]), torch.tensor(True), 1j, range(VOCAB), {1, 2},
]  # fmt: skip
SCALARS = st.integers(0, len(ODD) - 1).map(lambda index: ODD[index])
IDS = st.integers(0, VOCAB)
VALUES = st.one_of(
    SCALARS, st.lists(SCALARS | IDS, max_size=3), st.dictionaries(IDS, SCALARS, max_size=2), JSON
)
NAMES = [each.name for each in fields(SamplingParams)]


@pytest.fixture(scope="module")
def engine(w0, device):
    options = {"tokenizer": tiny_tokenizer(), "max_adapters": 1, "max_model_len": 12}
    with open_engine(w0, device, **options) as engine:
        engine.load_adapter("a", adapted(w0, r=2))
        yield engine


@pytest.fixture(scope="module")
def alone(engine):
    return engine.submit(*NEIGHBOUR).result()


def runs_beside_a_neighbour(engine, alone, settings, prompt=(5, 7)):
    """Returns whether it was accepted."""
    try:
        params = SamplingParams(**{"thinking_tokens": (8, 9)} | settings)
        engine.pause()
        odd = engine.submit(prompt, params)
    except RequestError:
        return False
    neighbour = engine.submit(*NEIGHBOUR)
    engine.resume()
    assert len(odd.result()) == params.n
    assert neighbour.result() == alone
    return True


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", NAMES)
def test_each_odd_value_in_each_setting_is_refused_or_runs(engine, alone, name):
    values = [*ODD, *([each] for each in ODD), *({3: each} for each in ODD), (0, 1), {"a": 1}]
    values = [each for each in values if name != "n" or not isinstance(each, int) or each != VOCAB]
    assert {runs_beside_a_neighbour(engine, alone, {name: each}) for each in values} == {
        True,
        False,
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(SEEDED, max_examples=120)
@given(st.data())
def test_odd_values_together_are_refused_or_run(engine, alone, data):
    """Each value that is refused alone is left out, or hardly any would run."""
    chosen = {}
    for name in data.draw(st.permutations(NAMES))[:12]:
        value = data.draw(VALUES)
        try:
            if SamplingParams(**chosen | {name: value}).n < 9:
                chosen[name] = value
        except RequestError:
            pass
    runs_beside_a_neighbour(engine, alone, chosen, data.draw(st.just([5, 7]) | VALUES))


def test_a_bias_that_changes_after_its_check_harms_nobody(engine, alone):
    params = SamplingParams(logit_bias={5: 1.0}, max_tokens=2)
    engine.pause()
    request, neighbour = engine.submit([1], params), engine.submit(*NEIGHBOUR)
    params.logit_bias[10**9] = "x"
    engine.resume()
    assert (len(request.result()[0].token_ids), neighbour.result()) == (2, alone)
    with pytest.raises(RequestError, match="logit_bias"):
        engine.submit([1], params)


def test_a_request_at_the_limits_leaves_nothing_behind(w0):
    def held(core):
        owners = core.scheduler._rows, core.worker.policy.sampler
        arrays = (each for owner in owners for each in vars(owner).values())
        return sum(each.nbytes for each in arrays if isinstance(each, np.ndarray))

    with open_engine(w0, tokenizer=tiny_tokenizer()) as engine:
        before = engine._loop.call(held)
        params = SamplingParams(
            stop_token_ids=[*range(1, VOCAB)] * 200, logprob_token_ids=[3] * 10_000, min_tokens=2,
            stop=[f"{n}" * 100 for n in range(limits.STOP_STRINGS)], ignore_eos=True, seed=0,
        )  # fmt: skip
        (rollout,) = engine.generate([1], params)
        assert rollout.token_ids == [0, 0, rollout.stop_reason]
        assert engine._loop.call(held) == before


def test_past_each_limit_the_refusal_needs_little_memory(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    words = [sys.executable, "-m", "tests.api.past_the_limits", tmp_path]
    run = subprocess.run(words, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (run.returncode, run.stdout.strip()) == (0, "all refused"), run.stderr[-2000:]


def test_the_manual_has_each_limit():
    page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    stated = set(re.findall(r"\d[\d,]*\d", page.partition("## Limits")[2].partition("\n## ")[0]))
    assert {f"{value:,}" for name, value in vars(limits).items() if name.isupper()} <= stated
