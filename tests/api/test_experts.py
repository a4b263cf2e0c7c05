"""The experts that a rollout reports, and their replay in the trainer."""

import copy

import numpy as np
import pytest
import torch

from rollout import RequestError, SamplingParams, train
from tests.drafters import Oracle, open_speculating
from tests.tiny import advance, ids_of, open_engine, random_ids, tiny_model
from tests.variants import variant_model

PROMPTS = [random_ids(200)[:length] for length in (1, 64, 70, 130)]
PARAMS = SamplingParams(n=2, seed=0, max_tokens=70, return_experts=True)


def with_routers_hooked(model, ids, hook):
    routers = [each for name, each in model.named_modules() if name.endswith("mlp.gate")]
    handles = [each.register_forward_hook(hook) for each in routers]
    logits = model(torch.tensor([ids])).logits[0]
    for handle in handles:
        handle.remove()
    return logits


@pytest.mark.parametrize("variant", ["qwen3-moe-some-layers", "mixtral"])
def test_they_are_those_of_transformers(device, variant):
    model, chosen = variant_model(variant), []
    with open_engine(model, device, dtype="float32") as engine:
        rollout = engine.generate(PROMPTS[2:3], PARAMS)[1]
    ids = rollout.prompt_ids + rollout.token_ids[:-1]
    with_routers_hooked(model, ids, lambda module, inputs, output: chosen.append(output[2]))
    assert rollout.experts.dtype == np.uint8
    assert rollout.experts.tolist() == torch.stack(chosen, 1).tolist()


@pytest.mark.slow
def test_across_cache_hits_preemption_sleep_and_speculation(device):
    with open_engine(
        variant_model("qwen3-moe"), device, max_running=1, prefix_cache=False, cuda_graphs=False
    ) as engine:
        alone = engine.generate(PROMPTS, PARAMS)
    with open_engine(
        variant_model("qwen3-moe"), device, kv_tokens=448, max_step_tokens=50
    ) as engine:
        engine.generate(PROMPTS, SamplingParams(max_tokens=1))  # Fills the cache, and asks nothing.
        cached = engine.generate(PROMPTS, PARAMS)
        assert cached == alone
        assert cached[2].cached_tokens == 63
        assert engine.stats()["preemptions"] > 0
        engine.pause()
        request = engine.submit(PROMPTS[0], PARAMS)
        advance(engine, 9)
        engine.sleep()
        engine.wake()
        engine.resume()
        assert request.result() == alone[:2]
    with open_speculating(variant_model("qwen3-moe"), device, Oracle(alone, 0.2)) as engine:
        assert engine.generate(PROMPTS, PARAMS) == alone
        assert engine.stats()["accepted_tokens"] > 100


def test_replay_keeps_the_bits_and_then_keeps_the_routing(device):
    model = train.align(variant_model("qwen3-moe").to(device), dtype="float32")
    with open_engine(model, device, dtype="float32") as engine:
        rollouts = engine.generate(PROMPTS, PARAMS)
    replayed = train.logprob(model, *ids_of(rollouts), experts=[each.experts for each in rollouts])
    assert [each.tolist() for each in replayed] == [each.logprobs for each in rollouts]

    def reroute(module, inputs, output):
        experts = torch.from_numpy(next(layers)).long()
        logits = inputs[0] @ module.weight.T
        return output[0], logits.gather(1, experts).softmax(1), experts

    rollout, other = rollouts[4], variant_model("qwen3-moe", 1)
    layers = iter(rollout.experts.swapaxes(0, 1))
    logits = with_routers_hooked(other, rollout.prompt_ids + rollout.token_ids[:-1], reroute)
    exact = logits[-70:].log_softmax(1)[range(70), rollout.token_ids]
    ours = train.align(copy.deepcopy(other).to(device), dtype="float32")
    (free,) = train.logprob(ours, *ids_of([rollout]))
    (forced,) = train.logprob(ours, *ids_of([rollout]), experts=[rollout.experts])
    assert (forced.cpu() - exact).abs().max() < 1e-4 < 0.1 < (free.cpu() - exact).abs().max()
    exact.sum().backward()
    forced.sum().backward()
    for first, second in zip(ours.parameters(), other.parameters(), strict=True):
        assert (first.grad.cpu() - second.grad).norm() < 1e-3 * second.grad.norm()


@pytest.mark.parametrize(
    ("experts", "cause"),
    [
        ([], "each of 1 completions"),
        ([np.zeros((3, 2, 3), int)], r"shape \[2, 2, 3\]"),
        ([np.zeros((2, 2, 3))], "float64"),
        ([np.full((2, 2, 3), 7)], "outside 0 to 6"),
    ],
)
def test_a_routing_that_does_not_fit_is_refused(experts, cause):
    with pytest.raises(RequestError, match=cause):
        train.logprob(train.align(variant_model("qwen3-moe")), [[1]], [[2, 3]], experts=experts)


def test_a_dense_model_has_none(engine):
    with pytest.raises(RequestError, match="mixture of experts"):
        engine.submit([1], PARAMS)
    with pytest.raises(RequestError, match="no mixture of experts"):
        train.logprob(train.align(tiny_model()), [[1]], [[2]], experts=[[]])


def test_a_load_balancing_loss_is_refused_rather_than_left_out():
    model, ids = train.align(variant_model("qwen3-moe")), torch.tensor([[1, 2, 3]])
    model.config.output_router_logits = True
    with pytest.raises(RequestError, match="output_router_logits"):
        model(ids, labels=ids)
