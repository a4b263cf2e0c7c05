"""KV that has left a sliding window is freed, which changes no bit and keeps prefix hits."""

import pytest
import torch

from rollout import ModelError, SamplingParams
from rollout.engine.cache.spec import CacheGroups, CacheSpec
from rollout.kernels.layout import Heads
from tests.tiny import ids_of, open_engine, random_ids, slow, trace
from tests.variants import variant_model

FIVE_IN_SIX = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
}
PARAMS = SamplingParams(n=2, seed=3, max_tokens=70)


@pytest.fixture(scope="module")
def model():
    return variant_model("gemma3", **FIVE_IN_SIX)


def keep_every_page(monkeypatch):
    monkeypatch.setattr("rollout.engine.execution.budget._cache_groups", lambda *_: CacheGroups())


def two_turns(engine):
    shared = random_ids(600)
    first = engine.generate([shared, shared + random_ids(130), random_ids(40)], PARAMS)
    prompts = [each.prompt_ids + each.token_ids + [7] * 9 for each in first[:3]]
    return first + engine.generate(prompts, SamplingParams(seed=3, max_tokens=5))


@pytest.mark.gate
@pytest.mark.parametrize("kv_dtype", [slow("auto"), "fp8"])
def test_the_bits_and_the_prefix_hits_of_a_pool_that_frees_nothing(
    model, device, kv_dtype, monkeypatch
):
    options = {"kv_dtype": kv_dtype, "max_step_tokens": 200, "dtype": "bfloat16"}
    with open_engine(model, device, **options) as engine:
        freeing = two_turns(engine)
    with open_engine(model, device, kv_tokens=448, max_model_len=900, **options) as engine:
        tight = two_turns(engine)
        assert engine.stats()["preemptions"] > 0
        scored = engine.logprob(*ids_of(tight[::3]))
    keep_every_page(monkeypatch)
    with open_engine(model, device, **options) as engine:
        keeping = two_turns(engine)

    assert trace(freeing) == trace(tight) == trace(keeping)
    assert [each.logprobs for each in scored] == [each.logprobs for each in keeping[::3]]
    assert [each.cached_tokens for each in freeing] == [each.cached_tokens for each in keeping]
    assert freeing[2].cached_tokens == 576
    assert freeing[6].cached_tokens == 640


def test_a_length_that_the_windows_cannot_make_room_for_is_refused(model):
    with pytest.raises(ModelError, match="max_model_len=2048 exceeds the KV pool"):
        open_engine(model, kv_tokens=448, max_model_len=2048)


@pytest.mark.parametrize(
    ("windowed", "full", "windows", "layers_a_page"),
    [
        (0, 28, 0, 28),
        (32, 0, 1, 32),
        (12, 12, 1, 12),
        (40, 8, 5, 8),
        (29, 5, 6, 5),
        (52, 10, 6, 10),
    ],
)
def test_layers_form_groups_of_one_size(windowed, full, windows, layers_a_page):
    heads = Heads(8, 4, 256)
    specs = [CacheSpec(heads, 1024)] * windowed + [CacheSpec(heads, None)] * full
    specs = [specs[at] for at in torch.randperm(len(specs), generator=torch.Generator())]
    groups = CacheGroups.of(specs)
    places = groups.places(len(specs))
    assert len(set(places)) == len(specs)
    assert [groups.windows[group] for group, _ in places] == [each.window for each in specs]
    assert groups.windows.count(1024) == windows
    assert 1 + max(index for _, index in places) == layers_a_page
