"""A prefix that sequences share is computed once, which changes no bit and hardly a gradient."""

import numpy as np
import pytest
import torch

from rollout import SamplingParams, train
from tests.api.test_adapters import adapted
from tests.tiny import ids_of, open_engine, random_ids, tiny_model
from tests.train.test_gradients import gradients, worst_error
from tests.trees import random_tree
from tests.variants import VARIANTS, variant_model

CASES = [
    ("qwen3", {}),
    ("gemma3", {"kv_dtype": "fp8"}),
    ("qwen3.5-moe", {}),
    ("olmo3", {}),
    ("gpt-oss", {}),
    ("nemotron3", {}),
    ("gemma4-moe", {}),
    ("glm4.7-flash", {}),
]


def rollouts_of_a_tree(engine, seed, **settings):
    """Greedy samples of equal prompts are equal, and a last turn goes on from the first rollout."""
    params = SamplingParams(n=2, max_tokens=5, top_k=2, **settings)
    rollouts = engine.generate(random_tree(seed, count=7, longest=200), params)
    return rollouts + engine.generate(rollouts[0].prompt_ids + rollouts[0].token_ids[:3], params)


def loss_of(logprobs):
    joined = torch.cat(logprobs)
    return (joined * torch.linspace(-1, 2, len(joined), device=joined.device)).mean()


def check_sharing(model, rollouts, *, with_gradients=True, replays=False):
    def logprobs(some):
        experts = [each.experts for each in some] if replays else None
        return train.logprob(model, *ids_of(some), experts=experts)

    shared, alone = logprobs(rollouts), [logprobs([each])[0] for each in rollouts]
    assert [each.tolist() for each in shared] == [each.logprobs for each in rollouts]
    assert [each.tolist() for each in alone] == [each.logprobs for each in rollouts]
    if with_gradients:
        error = worst_error(gradients(model, loss_of(shared)), gradients(model, loss_of(alone)))
        print(f"largest relative error of a parameter's gradient: {error:.1e}")
        assert error < 1e-3


def check_variant(variant, options, dtype, seed, device):
    model = variant_model(variant).to(device)
    with open_engine(model, device, dtype=dtype, cuda_graphs=False, **options) as engine:
        rollouts = rollouts_of_a_tree(engine, seed)
    train.align(model, dtype=dtype, **options)
    check_sharing(model, rollouts, with_gradients=dtype == "float32")


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.gate)])
@pytest.mark.parametrize(("variant", "options"), CASES)
def test_a_random_tree(variant, options, dtype, device):
    check_variant(variant, options, dtype, len(variant + dtype), device)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("variant", VARIANTS)
def test_random_trees_in_every_family(variant, seed, device):
    check_variant(variant, {}, "float32", seed + 4 * list(VARIANTS).index(variant), device)


@pytest.mark.parametrize("lora", ["merged", "adapter"])
def test_with_lora_and_gradient_checkpointing(lora, device):
    base = tiny_model()
    model = train.align(adapted(base, r=4).to(device).train(), dtype="float32", lora=lora)
    model.gradient_checkpointing_enable()
    source = model if lora == "merged" else base
    with open_engine(source, device, dtype="float32", max_adapters=1) as engine:
        engine.load_adapter("a", model)
        rollouts = rollouts_of_a_tree(engine, 0, adapter="a" if lora == "adapter" else None)
    check_sharing(model, rollouts)


def rows_computed(model, *arguments, **options):
    seen = []
    hook = model.model.layers[0].register_forward_hook(lambda *call: seen.append(len(call[2])))
    results = train.logprob(model, *arguments, **options)
    hook.remove()
    return sum(seen), results


def test_each_distinct_prefix_takes_one_row():
    model, system = train.align(tiny_model()), random_ids(150)
    prompts = [[*system, *[task] * 50] for task in (1, 2)] * 8
    completions = [[sample // 2, 7, 7, 7] for sample in range(16)]
    assert rows_computed(model, prompts, completions)[0] == 150 + 2 * 50 + 16 * 3


def test_a_replayed_prefix_is_shared_as_far_as_its_experts_agree(device):
    model = variant_model("mixtral").to(device)
    with open_engine(model, device, dtype="float32") as engine:
        rollouts = rollouts_of_a_tree(engine, 1, return_experts=True)
    check_sharing(train.align(model, dtype="float32"), rollouts, replays=True)

    routes = np.tile([0, 1], (2, 30, 2, 1))
    routes[1, 20, 0] = 2, 3
    pair = [random_ids(28)] * 2, [[4, 5, 6]] * 2
    rows, shared = rows_computed(model, *pair, experts=routes)
    alone = [train.logprob(model, pair[0][0], pair[1][0], experts=[each])[0] for each in routes]
    assert rows == 20 + 2 * 10
    assert shared[0].tolist() == alone[0].tolist() != alone[1].tolist() == shared[1].tolist()
