"""Real models against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollout import SamplingParams, train
from tests.tiny import SMOL, exact_logprobs, ids_of, open_engine, picked, trace
from tests.train.test_gradients import gradients, worst_error

pytestmark = pytest.mark.hub

QUESTIONS = ["What is the capital of France?", "Explain photosynthesis. " * 30, "Write a haiku."]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]


@pytest.fixture(scope="module")
def oracle():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


def logprobs_under(model, rollouts):
    each = (picked(exact_logprobs(model, r.prompt_ids, r.token_ids), r.token_ids) for r in rollouts)
    return torch.cat(list(each))


def reported(rollouts):
    return torch.tensor([logprob for each in rollouts for logprob in each.logprobs])


def test_float32_logprobs_match(oracle, device):
    with open_engine(SMOL, device, dtype="float32", cuda_graphs=False) as engine:
        rollouts = engine.generate(CHATS, SamplingParams(n=2, seed=0, max_tokens=24))
    error = (reported(rollouts) - logprobs_under(oracle, rollouts)).abs().max()
    print(f"largest error in float32: {error:.1e}")
    assert error < 1e-3


def test_it_answers_and_keeps_the_promise(device):
    params = SamplingParams(n=3, seed=0, max_tokens=16, top_p=0.95)
    with open_engine(SMOL, device) as engine:
        (answer,) = engine.generate(CHATS[0], SamplingParams(temperature=0, max_tokens=40))
        assert (answer.text, answer.stop_reason) == ("The capital of France is Paris.", 2)
        rollouts = engine.generate(CHATS, params)
        scores = engine.logprob([r.prompt_ids for r in rollouts], [r.token_ids for r in rollouts])
    assert [each.logprobs for each in scores] == [each.logprobs for each in rollouts]
    with open_engine(SMOL, device, max_step_tokens=50, cuda_graphs=False) as engine:
        assert trace(engine.generate(CHATS[1], params)) == trace(rollouts[3:6])


@pytest.mark.slow
def test_fp8_moves_logprobs_little(device):
    with open_engine(SMOL, device, dtype="float32") as engine:
        rollouts = engine.generate(CHATS, SamplingParams(n=4, seed=0, max_tokens=100))
    ids = [each.prompt_ids for each in rollouts], [each.token_ids for each in rollouts]
    errors = []
    for options in ({"kv_dtype": "fp8"}, {"weight_dtype": "fp8"}, {"dtype": "bfloat16"}):
        options = {"dtype": "float32", "cuda_graphs": False} | options
        with open_engine(SMOL, device, **options) as engine:
            errors.append(error := (reported(engine.logprob(*ids)) - reported(rollouts)).abs())
        print(f"{options}, {len(error)} tokens: mean {error.mean():.3f}, most {error.max():.2f}")
    assert all(0 < each.mean() < 0.2 for each in errors)


@pytest.mark.slow
def test_a_real_mixture_of_experts(device):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    params = SamplingParams(n=2, seed=0, max_tokens=12, return_experts=True)
    with open_engine(name, device, dtype="float32", cuda_graphs=False) as engine:
        (answer,) = engine.generate(CHATS[0], SamplingParams(temperature=0, max_tokens=12))
        rollouts = engine.generate(CHATS, params)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    error = (reported(rollouts) - logprobs_under(model, rollouts)).abs().max()
    print(f"largest error in float32: {error:.1e}; {answer.text!r}")
    assert error < 1e-3
    assert "Paris" in answer.text
    ids = [each.prompt_ids for each in rollouts], [each.token_ids for each in rollouts]
    train.align(model.to(device), dtype="float32")
    with torch.no_grad():
        replayed = train.logprob(model, *ids, experts=[each.experts for each in rollouts])
    assert torch.equal(torch.cat(replayed).cpu(), reported(rollouts))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_a_real_dense_model(name, device):
    """One copy of the float32 weights is in memory at a time. SmolLM3 still takes 18 GiB."""
    chats = [[{"role": "system", "content": "/no_think"}, *chat] for chat in CHATS[::2]]
    with open_engine(name, device, dtype="float32", cuda_graphs=False, kv_tokens=1024) as engine:
        (answer,) = engine.generate(chats[0], SamplingParams(temperature=0, max_tokens=9))
        rollouts = engine.generate(chats, SamplingParams(seed=0, max_tokens=12))
    assert "Paris" in answer.text
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    for parameter_name, parameter in model.named_parameters():
        parameter.data = parameter.data.float()
        parameter.requires_grad_("norm" in parameter_name or "layers.0." in parameter_name)

    plain = []
    for prompt, tokens in zip(*ids_of(rollouts), strict=True):
        logits = model(torch.tensor([prompt + tokens], device=device)).logits
        plain.append(picked(logits[0, len(prompt) - 1 : -1].log_softmax(1), tokens))
    error = (reported(rollouts) - torch.cat(plain).detach().cpu()).abs().max()
    exact = gradients(model, torch.cat(plain).sum())
    aligned = torch.cat(train.logprob(train.align(model, dtype="float32"), *ids_of(rollouts)))
    gradient_error = worst_error(gradients(model, aligned.sum()), exact)
    print(f"largest error of a logprob: {error:.1e}, and of a gradient: {gradient_error:.1e}")
    assert max(error, gradient_error) < 1e-3
    assert torch.equal(aligned.cpu(), reported(rollouts))


@pytest.mark.gpu
def test_bfloat16_is_as_accurate_as_transformers(oracle):
    with open_engine(SMOL, "cuda") as engine:
        rollouts = engine.generate(CHATS, SamplingParams(n=4, seed=0, max_tokens=200))
    half = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16).cuda()
    exact = logprobs_under(oracle, rollouts)
    ours, theirs = (
        (reported(rollouts) - exact).abs(),
        (logprobs_under(half, rollouts) - exact).abs(),
    )
    print(
        f"mean error over {len(exact)} tokens: {ours.mean():.4f}, transformers {theirs.mean():.4f}"
    )
    print(*(repr(each.text[:200]) for each in rollouts[::4]), sep="\n")
    assert ours.mean() <= 1.5 * theirs.mean()
    assert ours.max() <= 1.5 * theirs.max()
