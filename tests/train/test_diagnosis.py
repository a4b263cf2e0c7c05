"""A model takes its settings from an engine, and one call names the cause of any gap."""

import pytest
import torch

from rollout import ModelError, SamplingParams, train
from tests.api.test_adapters import adapted
from tests.pool.replicas import open_pool
from tests.tiny import ids_of, open_engine, random_ids, tiny_model

SETTINGS = {"dtype": "bfloat16", "kv_dtype": "fp8", "vocab_limit": 260}


@pytest.fixture(scope="module")
def plain(w0):
    with open_engine(w0, max_adapters=1) as engine:
        yield engine


def test_like_takes_every_setting(w0, device):
    with open_engine(w0, device, **SETTINGS) as engine:
        rollouts = engine.generate([random_ids(70)], SamplingParams(n=2, max_tokens=5))
        for like in (engine, engine.fingerprint):
            model = train.align(tiny_model().to(device), like=like, dtype=torch.bfloat16)
            logprobs = train.logprob(model, *ids_of(rollouts))
            assert [each.tolist() for each in logprobs] == [each.logprobs for each in rollouts]
        assert train.diagnose(model, engine, rollouts[0]) == []
        assert train.diagnose(train.align(model, dtype="float32"), engine) == [
            "the model has dtype='float32', and the engine 'bfloat16'",
            "the model has kv_dtype='auto', and the engine 'fp8'",
            "the model has vocab_limit=None, and the engine 260",
        ]


def test_a_pool_serves_as_well(w0, threads):
    with open_pool(w0, 1, **SETTINGS) as pool:
        assert train.diagnose(train.align(tiny_model(), like=pool), pool) == []


def test_what_cannot_be_like_the_engine_is_refused(plain):
    for options, named in [
        ({"like": plain, "kv_dtype": "fp8"}, "kv_dtype='fp8' is given, but the engine has 'auto'"),
        ({"like": "cuda"}, "not an engine's fingerprint"),
        ({"like": 3}, "like must be an Engine"),
    ]:
        with pytest.raises(ModelError, match=named):
            train.align(tiny_model(), **options)
    for like, named in [
        (plain.fingerprint.replace("; cpu", "; cuda"), "device='cpu .* the engine 'cuda"),
        (plain.fingerprint.replace("torch 2", "torch 1"), "libraries="),
        (f"{plain.fingerprint}; flashinfer 0.6; not bit-reproducible", "attention='invariant'"),
    ]:
        with pytest.raises(ModelError, match=named):
            train.logprob(train.align(tiny_model(), like=like), [[1]], [[2]])


def hooked(name):
    model = tiny_model()
    model.get_submodule(name).register_forward_pre_hook(lambda _, x: (x[0].roll(1, -1), *x[1:]))
    return model


def stepped():
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] += 1e-3
    return model


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (
            stepped,
            "1 of the engine's 25 weights, at version 0, are not the model's: model.layers.1",
        ),
        (
            lambda: hooked("model.layers.1"),
            "model.layers.1 computes otherwise than the engine's: a",
        ),
        (lambda: hooked("model.embed_tokens"), "model.embed_tokens computes otherwise"),
        (lambda: hooked("model.norm"), "model.norm computes otherwise"),
        (lambda: hooked("lm_head"), "look for a hook on the head"),
        (
            lambda: tiny_model(rms_norm_eps=1e-3),
            "2 later layers: rms_norm_eps is 0.001 in the model",
        ),
    ],
)
def test_a_weight_or_a_layer_is_named(make, named, plain):
    (cause,) = train.diagnose(train.align(make()), plain)
    assert named in cause


def test_an_adapter_is_named(plain, w0):
    plain.load_adapter("a", model := adapted(w0, r=4))
    assert "not aligned" in train.diagnose(model, plain)[0]
    assert 'align with lora="adapter"' in train.diagnose(train.align(model), plain, adapter="a")[0]
    assert "sample with adapter=" in train.diagnose(train.align(model, lora="adapter"), plain)[0]
    assert train.diagnose(model, plain, adapter="a") == []
    plain.load_adapter("a", adapted(w0, 1, r=4))
    assert "adapter 'a' is not the model's" in train.diagnose(model, plain, adapter="a")[0]


def test_a_rollout_that_was_drawn_otherwise_is_named(w0):
    model = train.align(tiny_model())
    with open_engine(w0) as engine:
        (rollout,) = engine.generate([[1]], SamplingParams(max_tokens=3, temperature=0.5))
        assert train.diagnose(model, engine, rollout, temperature=0.5) == []
        assert "another temperature" in train.diagnose(model, engine, rollout)[0]
        engine.update_weights(model := train.align(stepped()))
        assert "version 0 drew" in train.diagnose(model, engine, rollout, temperature=0.5)[0]
