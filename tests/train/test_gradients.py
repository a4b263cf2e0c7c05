"""An aligned model's gradients against those of transformers."""

import copy

import pytest
import torch

from rollout import train
from tests.tiny import random_ids, tiny_model
from tests.variants import VARIANTS, variant_model
from tests.weights.actors import lora_model

PROMPTS = [random_ids(length) for length in (1, 9, 100)]
COMPLETIONS = [random_ids(length, seed=1) for length in (1, 30, 280)]


def loss_of(logprobs, entropies):
    weights = torch.linspace(-1, 2, sum(map(len, logprobs)), device=logprobs[0].device)
    return (weights * torch.cat(logprobs) + 0.3 * weights.flip(0) * torch.cat(entropies)).mean()


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.float() for name, p in model.named_parameters() if p.requires_grad}


def ours(model):
    results = train.logprob(model, PROMPTS, COMPLETIONS, temperature=0.8, entropy=True)
    return gradients(model, loss_of(*results))


def theirs(model):
    logprobs, entropies = [], []
    for prompt, completion in zip(PROMPTS, COMPLETIONS, strict=True):
        ids = torch.tensor([prompt + completion], device=model.device)
        rows = (model(ids).logits[0, len(prompt) - 1 : -1].float() / 0.8).log_softmax(1)
        logprobs.append(rows[range(len(completion)), completion])
        entropies.append(-(rows.exp() * rows).sum(1))
    return gradients(model, loss_of(logprobs, entropies))


def worst_error(actual, exact):
    assert actual.keys() == exact.keys()
    return max(((actual[name] - exact[name]).norm() / exact[name].norm()).item() for name in exact)


@pytest.mark.parametrize("variant", VARIANTS)
def test_float32_gradients_match(variant, device):
    model = variant_model(variant).to(device)
    exact = theirs(model)
    error = worst_error(ours(train.align(model, dtype="float32")), exact)
    print(f"largest relative error of a parameter's gradient: {error:.1e}")
    assert error < 1e-3


@pytest.mark.parametrize("variant", ["llama", "mistral-window", "qwen2", "qwen3", "qwen3.5"])
def test_bfloat16_gradients_are_as_accurate_as_those_of_transformers(variant, device):
    model = variant_model(variant).to(device)
    rounded = copy.deepcopy(model)
    for master, parameter in zip(model.parameters(), rounded.parameters(), strict=True):
        parameter.data = parameter.data.bfloat16()
        master.data.copy_(parameter)
    exact = theirs(model)
    allowed = 1.5 * worst_error(theirs(rounded), exact)
    for each in (model, rounded):
        assert worst_error(ours(train.align(each, dtype="bfloat16")), exact) < allowed


def test_lora_gradients_match(device):
    model = lora_model(0).to(device)
    exact = theirs(model)
    assert worst_error(ours(train.align(model, dtype="float32")), exact) < 1e-3


@pytest.mark.parametrize("variant", ["qwen3", "gemma4"])
def test_the_loss_on_labels_matches(variant):
    model, ids = variant_model(variant), torch.tensor([random_ids(40), random_ids(40, seed=1)])
    mask = torch.arange(40) < torch.tensor([[40], [23]])
    inputs = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}
    exact = gradients(model, model(**inputs).loss)
    assert worst_error(gradients(model, train.align(model)(**inputs).loss), exact) < 1e-3


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_nothing_but_what_is_kept(reentrant):
    def run():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            results = train.logprob(model, PROMPTS, COMPLETIONS, entropy=True)
        return gradients(model, loss_of(*results)), [each.numel() for each in kept]

    model = train.align(tiny_model(vocab_size=2000).train())
    plain, all_kept = run()
    assert max(all_kept) < 2000 * 100  # No logits.
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    recomputed, few_kept = run()
    assert worst_error(recomputed, plain) == 0
    assert sum(few_kept) < sum(all_kept) / 2
