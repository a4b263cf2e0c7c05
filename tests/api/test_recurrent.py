"""Models with recurrent layers: the same bits whatever happens to a state, and prefix hits."""

import copy
import re
from dataclasses import replace

import pytest
import torch

from rollout import Engine, ModelError, SamplingParams, train
from rollout.engine.execution.step_output import StepOutput
from tests.api.test_adapters import adapted
from tests.drafters import open_speculating
from tests.tiny import (
    advance,
    ids_of,
    open_engine,
    random_ids,
    slow,
    steps_to_a_turn,
    tiny_tokenizer,
    trace,
)
from tests.variants import variant_model

ALONE = {"max_running": 1, "prefix_cache": False, "cuda_graphs": False}
# Either side of the convolution's reach, a fold, a log's length, a page and a chunk.
LENGTHS = 1, 2, 3, 4, 5, 8, 9, 10, 14, 15, 63, 64, 65, 129, 511, 513


@pytest.fixture(scope="module")
def model():
    return variant_model("qwen3.5")


def alone(model, device, prompts, params, **options):
    with steps_to_a_turn(1), open_engine(model, device, **ALONE | options) as engine:
        return engine.generate(prompts, params)


@pytest.mark.gate
@pytest.mark.parametrize(
    ("variant", "arithmetic"),
    [("qwen3.5", {}), slow("qwen3.5-moe", {"kv_dtype": "fp8"}), slow("qwen3-next", {})],
)
def test_sampler_scorer_and_trainer_agree_in_every_bit(device, variant, arithmetic):
    model, arithmetic = variant_model(variant), {"dtype": "bfloat16", **arithmetic}
    prompts = [random_ids(513)[:length] for length in LENGTHS]
    params = SamplingParams(n=2, seed=0, max_tokens=19, return_experts="moe" in variant)
    with open_engine(model, device, **arithmetic) as engine:
        roomy = engine.generate(prompts, params)
        scored = engine.logprob(*ids_of(roomy))
    with open_engine(model, device, kv_tokens=576, max_step_tokens=37, **arithmetic) as engine:
        tight = engine.generate(prompts, params)
        assert engine.stats()["preemptions"] > 0
    aligned = train.align(copy.deepcopy(model).to(device), **arithmetic)
    experts = [each.experts for each in tight] if params.return_experts else None
    trained = train.logprob(aligned, *ids_of(roomy), experts=experts)

    assert roomy == tight
    assert [each.logprobs for each in scored] == [each.logprobs for each in roomy]
    assert [each.tolist() for each in trained] == [each.logprobs for each in roomy]


@pytest.mark.parametrize("length", [2, 64, 65, 100])
def test_siblings_share_one_prefill(model, device, length):
    with open_engine(model, device, cuda_graphs=False) as engine:
        rollouts = engine.generate([random_ids(length)], SamplingParams(n=4, max_tokens=3))
    assert [each.cached_tokens for each in rollouts] == [0] + [length - 1] * 3


@pytest.mark.gate
@pytest.mark.parametrize("ending", [slow("length"), "stop id", "stop string"])
def test_a_next_turn_starts_from_the_last(model, device, ending, monkeypatch):
    """However far the device has run past the end."""
    monkeypatch.setattr(StepOutput, "is_ready", lambda self: False)
    tokenizer, contexts, turns = tiny_tokenizer(), [random_ids(40)], []
    stops = {
        "length": {"max_tokens": 23},
        "stop id": {"stop_token_ids": range(65, 73)},
        "stop string": {"stop": list("abcdefgh")},
    }
    params = SamplingParams(**{"seed": 0, "max_tokens": 300, "ignore_eos": True} | stops[ending])
    with steps_to_a_turn(16), open_engine(model, device, tokenizer=tokenizer) as engine:
        for _ in range(6):
            turns += engine.generate(contexts[-1:], params)
            contexts.append(contexts[-1] + turns[-1].token_ids + [7] * 9)
    assert {each.finish_reason for each in turns} == {ending.split()[0]}
    assert [each.cached_tokens for each in turns[1:]] == [len(c) - 10 for c in contexts[1:-1]]
    assert turns == [
        replace(each, prompt_index=0)
        for each in alone(model, device, contexts[:-1], params, tokenizer=tokenizer)
    ]


def test_a_shared_prefix_is_computed_at_most_twice(model, device):
    prompts = [random_ids(200) + random_ids(30, seed) for seed in range(5)]
    params = SamplingParams(seed=0, max_tokens=4)
    with open_engine(model, device, cuda_graphs=False) as engine:
        rollouts = engine.generate(prompts, params)
    assert [each.cached_tokens for each in rollouts] == [0, 0, 192, 192, 192]
    assert trace(rollouts) == trace(alone(model, device, prompts, params))


@pytest.mark.gate
@pytest.mark.filterwarnings("ignore:prompts 0 and 1")  # The repeat makes drafts right.
@pytest.mark.slow
def test_drafts_that_are_right_and_wrong(model, device):
    params = [SamplingParams(seed=seed, max_tokens=70, top_k=2) for seed in (0, 0, 1, 2)]
    with open_speculating(model, device, max_running=1) as engine:
        drafted = engine.generate([[5, 6, 7]] * 4, params)
        stats = engine.stats()
    assert stats["drafted_tokens"] > stats["accepted_tokens"] > 50
    assert drafted == alone(model, device, [[5, 6, 7]] * 4, params)


def test_an_update_in_flight_may_keep_the_state_but_never_shares_it(model, device):
    newer, params = variant_model("qwen3.5", 1), SamplingParams(seed=0, max_tokens=30)
    with open_engine(model, device, cuda_graphs=False) as engine:
        engine.pause()
        request = engine.submit(random_ids(70), params)
        advance(engine, 11)
        engine.update_weights(newer, in_flight="keep_kv")
        engine.resume()
        (mixed,) = request.result()
        prompts = [mixed.prompt_ids, mixed.prompt_ids + mixed.token_ids]
        later = engine.generate(prompts, params)
    assert mixed.versions == [0] * 11 + [1] * 19
    assert trace(later) == trace(alone(newer, device, prompts, params))


@pytest.mark.parametrize("variant", ["qwen3.5", "qwen3-next"])
def test_an_adapter_on_every_projection(device, variant):
    base = variant_model(variant)
    names = [name for name, _ in base.named_modules() if re.search(r"attn\.\w*proj\w*$", name)]
    model = adapted(base, r=4, target_modules=sorted({name.split(".")[-1] for name in names}))
    with open_engine(base, device, dtype="float32", max_adapters=1, cuda_graphs=False) as engine:
        engine.load_adapter("a", model)
        (own,) = engine.generate([random_ids(70)], SamplingParams(max_tokens=20, adapter="a"))
    ids = torch.tensor([own.prompt_ids + own.token_ids])
    theirs = model(ids).logits[0, 69:-1].log_softmax(1)[range(20), own.token_ids]
    assert own.logprobs == pytest.approx(theirs.tolist(), abs=1e-3)
    aligned = train.align(model.to(device), dtype="float32", lora="adapter")
    assert train.logprob(aligned, *ids_of([own]))[0].tolist() == own.logprobs


@pytest.mark.slow
def test_memory_divides_itself_and_every_request_finishes(model):
    params = SamplingParams(n=6, seed=0, max_tokens=40)
    prompts, limits = [random_ids(n) for n in (3, 90, 400)], {"max_step_tokens": 64}
    with Engine(model, device="cpu", memory=3 << 20, max_model_len=512, **limits) as engine:
        sized = engine._loop.batcher.scheduler.limits
        assert 1 < sized.rows < sized.state_slots < 18
        assert engine._loop.batcher.worker.memory.kv.data.nbytes < 3 << 20
        assert engine.generate(prompts, params) == alone(model, "cpu", prompts, params)


def test_a_recurrent_draft_model_is_refused(model):
    with pytest.raises(ModelError, match="draft model cannot have recurrent layers"):
        open_engine(model, speculation=model)
