"""LoRA adapters that share a batch with each other and with the base model."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from rollout import EngineStateError, ModelError, RequestError, SamplingParams, WeightError, train
from rollout.engine.execution.step_output import StepOutput
from tests.drafters import Oracle, open_speculating
from tests.tiny import (
    advance,
    exact_logprobs,
    ids_of,
    open_engine,
    picked,
    random_ids,
    slow,
    tiny_model,
    trace,
)
from tests.train.test_gradients import ours, theirs, worst_error
from tests.variants import variant_model

PROMPTS = [random_ids(200)[:length] for length in (3, 64, 130)]
PARAMS = SamplingParams(n=2, seed=0, max_tokens=12)
SETTINGS = {
    "all": {"r": 4},
    "some": {"r": 16, "target_modules": ["v_proj", "up_proj"], "use_rslora": True},
    "patterns": {"r": 3, "rank_pattern": {"q_proj": 9}, "alpha_pattern": {"1.mlp.down_proj": 2}},
}


def adapted(base, seed=0, **settings):
    defaults = {"target_modules": "all-linear", "init_lora_weights": False, "lora_alpha": 5}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return get_peft_model(copy.deepcopy(base), LoraConfig(**defaults | settings))


@pytest.fixture(scope="module")
def models(w0):
    return {name: adapted(w0, seed, **each) for seed, (name, each) in enumerate(SETTINGS.items())}


def alone(base, model, device, prompts=PROMPTS, params=PARAMS):
    """On an engine that has nothing else."""
    options = {"max_running": 1, "prefix_cache": False, "cuda_graphs": False}
    with open_engine(base, device, max_adapters=int(model is not None), **options) as engine:
        if model is not None:
            engine.load_adapter("only", model)
        return trace(engine.generate(prompts, replace(params, adapter=model and "only")))


@pytest.mark.parametrize("name", SETTINGS)
def test_logprobs_match_peft_from_a_model_or_its_folder(w0, models, device, name, tmp_path):
    models[name].save_pretrained(tmp_path)
    with open_engine(w0, device, dtype="float32", max_adapters=2, cuda_graphs=False) as engine:
        engine.load_adapter("live", models[name])
        engine.load_adapter("saved", tmp_path)
        live, saved = (
            engine.generate(PROMPTS, replace(PARAMS, adapter=n)) for n in engine.adapters
        )
    assert live == saved
    for each in live:
        exact = picked(
            exact_logprobs(models[name], *(x[0] for x in ids_of([each]))), each.token_ids
        )
        assert each.logprobs == pytest.approx(exact.tolist(), abs=1e-4)


@pytest.mark.filterwarnings("ignore:prompts 0 and")
@pytest.mark.parametrize("options", [slow({}), {"kv_tokens": 320, "max_step_tokens": 37}], ids=str)
def test_a_mixed_batch_equals_each_alone(w0, models, device, options, monkeypatch):
    monkeypatch.setattr(StepOutput, "is_ready", lambda self: False)
    names = [None, *models]
    expected = [alone(w0, models.get(name), device) for name in names]
    assert len({str(each) for each in expected}) == 4
    params = [replace(PARAMS, adapter=name) for name in names for _ in PROMPTS]
    with open_engine(w0, device, max_adapters=5, max_adapter_rank=40, **options) as engine:
        for name in reversed(models):
            engine.load_adapter(name, models[name])
        for _ in range(2):  # The second time from the cache.
            rollouts = engine.generate(PROMPTS * 4, params)
            assert trace(rollouts) == [each for some in expected for each in some]
        assert options or rollouts[-1].cached_tokens == 129
        for nth, name in enumerate(names):
            some = rollouts[6 * nth : 6 * nth + 6]
            scores = engine.logprob(*ids_of(some), adapter=name)
            assert [s.logprobs for s in scores] == [r.logprobs for r in some]
            assert scores[0].adapter_version == (name and 0)


@pytest.mark.slow
def test_replaced_in_flight_through_sleep_updates_and_speculation(w0, w1, models, device):
    params, first, second = replace(PARAMS, n=1, max_tokens=70), models["all"], models["some"]
    with open_speculating(w0, device, Oracle(), max_adapters=1) as engine:
        assert engine.load_adapter("a", first) == 0
        engine.pause()
        request, base = (engine.submit(PROMPTS[2], replace(params, adapter=n)) for n in ("a", None))
        advance(engine, 5)
        assert engine.load_adapter("a", second, version=7) == 7
        engine.resume()
        (rollout,), cut = request.result(), request.result()[0].adapter_versions.count(0)
        assert rollout.adapter_versions == [0] * cut + [7] * (70 - cut)
        assert cut >= 5
        (old,) = alone(w0, first, device, PROMPTS[2:], replace(params, max_tokens=cut))
        rest = [PROMPTS[2] + old[0]], replace(params, max_tokens=70 - cut)
        (new,) = alone(w0, second, device, *rest)
        assert trace([rollout]) == [(old[0] + new[0], old[1] + new[1])]
        assert trace(base.result()) == alone(w0, None, device, PROMPTS[2:], params)

        for model, is_asleep in ((second, False), (first, True)):
            engine.sleep(level=2)
            if is_asleep:
                assert engine.load_adapter("a", model) == 8
            engine.wake()
            engine.update_weights(w1)
            found = engine.generate(PROMPTS, replace(PARAMS, adapter="a"))
            assert trace(found) == alone(w1, model, device)
        engine.unload_adapter("a")
        engine.load_adapter("b", second)  # In the same slot, over the same cached prompts.
        assert engine.adapters == {"b": 0}
        found = engine.generate(PROMPTS, replace(PARAMS, adapter="b"))
        assert trace(found) == alone(w1, second, device)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("variant", ["qwen3", "phi3", "granitemoe"])
def test_an_aligned_peft_model_has_the_same_bits(device, variant, dtype):
    base = variant_model(variant)
    targets = {"target_modules": ["q_proj", "o_proj"]} if variant == "granitemoe" else {}
    model = adapted(base, r=6, **targets).to(device)
    train.align(model, dtype=dtype, lora="adapter")
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.1)
    with open_engine(base, device, dtype=dtype, max_adapters=2) as engine:
        for version in range(2):
            assert engine.load_adapter("policy", model) == version
            rollouts = engine.generate(PROMPTS, replace(PARAMS, adapter="policy"))
            logprobs = train.logprob(model, *ids_of(rollouts))
            assert [each.tolist() for each in logprobs] == [each.logprobs for each in rollouts]
            torch.cat(logprobs).mean().backward()
            optimizer.step()
        with model.disable_adapter():
            reference = [each.tolist() for each in train.logprob(model, *ids_of(rollouts))]
        assert reference == [each.logprobs for each in engine.logprob(*ids_of(rollouts))]


@pytest.mark.parametrize("variant", ["qwen3", "phi3"])
def test_gradients_match_those_of_peft(device, variant):
    model = adapted(variant_model(variant), r=4).to(device)
    exact = theirs(model)
    assert worst_error(ours(train.align(model, dtype="float32", lora="adapter")), exact) < 1e-3


def test_refusals_change_nothing(w0, models, tmp_path):
    models["all"].save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "adapter_config.json").read_text())
    path.write_text(json.dumps(config | {"init_lora_weights": "pissa"}))
    on_head = adapted(w0, target_modules=["lm_head"])
    sources = {
        "over max_adapter_rank=16": adapted(w0, r=17),
        "use_dora": adapted(w0, use_dora=True),
        "modules_to_save": adapted(w0, modules_to_save=["lm_head"]),
        "not lm_head.weight": on_head,
        "embed_tokens is not plain": adapted(w0, target_modules=["embed_tokens"]),
        "do not fit": adapted(tiny_model(head_dim=8)),
        "no LoRA adapter": w0,
        "pissa": tmp_path,
        "no readable": tmp_path / "nowhere",
        "not from a dict": {},
    }
    params = replace(PARAMS, adapter="a")
    with open_engine(w0, max_adapters=1) as engine:
        engine.load_adapter("a", models["all"])
        for cause, source in sources.items():
            with pytest.raises(WeightError, match=cause):
                engine.load_adapter("a", source)
        with pytest.raises(WeightError, match="max_adapters=1"):
            engine.load_adapter("b", models["all"])
        for call in (engine.unload_adapter, lambda n: engine.logprob([[1]], [[2]], adapter=n)):
            with pytest.raises(RequestError, match=r"no adapter 'b'.*: a"):
                call("b")
        engine.pause()
        request = engine.submit(PROMPTS[0], params)
        with pytest.raises(EngineStateError, match="2 unfinished"):
            engine.unload_adapter("a")
        engine.resume()
        assert trace(request.result()) == alone(w0, models["all"], "cpu")[:2]
        assert engine.adapters == {"a": 0}
    with pytest.raises(ModelError, match="only a merged adapter can change lm_head"):
        train.logprob(train.align(on_head, lora="adapter"), [[1]], [[2]])
