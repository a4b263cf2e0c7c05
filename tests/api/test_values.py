"""Reward and value models score with fixed bits, and a policy may carry a value head."""

import copy

import pytest
import torch
import transformers
from torch import nn

import rollout
from rollout import ModelError, RequestError, WeightError, train
from tests.api.test_adapters import adapted
from tests.pool.replicas import open_pool
from tests.tiny import classifier, fresh_probe, open_engine, probe, tiny_model, tiny_tokenizer
from tests.train.test_gradients import gradients, worst_error
from tests.trees import random_tree
from tests.variants import VARIANTS

TEXTS = random_tree(3, count=6, longest=150)
PROMPTS = [each[: (len(each) + 1) // 2] for each in TEXTS] + [[7]]
COMPLETIONS = [each[(len(each) + 1) // 2 :] for each in TEXTS] + [[]]


def exact_outputs(model):
    """From the last token of each prompt on."""
    for prompt, completion in zip(PROMPTS, COMPLETIONS, strict=True):
        hidden = model.model(torch.tensor([prompt + completion], device=model.device))[0]
        yield model.score(hidden)[0, len(prompt) - 1 :, 0]


@pytest.mark.parametrize(
    ("variant", "kind"), [("llama", "Sequence"), ("qwen3-moe", "Token"), ("qwen3-next", "Token")]
)
def test_values_are_those_of_transformers_with_fixed_bits(variant, kind, device):
    family, settings = VARIANTS[variant]
    model = classifier(kind, family, **settings).to(device)
    with open_engine(model, device, dtype="float32") as engine:
        together = engine.value(PROMPTS, COMPLETIONS)
    with open_engine(model, device, dtype="float32", max_step_tokens=17, kv_tokens=192) as engine:
        assert engine.value(PROMPTS[::-1], COMPLETIONS[::-1])[::-1] == together
        assert [each.reward for each in engine.value(TEXTS)] == [v.reward for v in together[:-1]]
        exact = list(exact_outputs(model))
        for each, wanted in zip(together, exact, strict=True):
            assert [*each.values, each.reward] == pytest.approx(wanted.tolist(), abs=1e-3)

        wanted = gradients(model, sum(each[:-1].sum() - 3 * each[-1] for each in exact))
        values, rewards = train.value(train.align(model, like=engine), PROMPTS, COMPLETIONS)
        assert [each.tolist() for each in values] == [each.values for each in together]
        assert rewards.tolist() == [each.reward for each in together]
        ours = gradients(model, torch.cat(values).sum() - 3 * rewards.sum())
        assert worst_error(ours, wanted) < 1e-3
        assert train.diagnose(model, engine) == []


@pytest.mark.gate
def test_a_critic_keeps_the_engines_bits_through_an_update(device):
    model = train.align(classifier("Token").to(device), dtype="bfloat16")
    with open_engine(model, device, dtype="bfloat16") as engine:
        for version in (0, 1):
            rewards, found = train.value(model, PROMPTS, COMPLETIONS)[1], engine.value(TEXTS)
            assert [(x, version) for x in rewards.tolist()[:-1]] == [
                (v.reward, v.version) for v in found
            ]
            rewards.sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.01).step()
            engine.update_weights(model)


def test_from_a_folder_on_a_chat_with_an_adapter_and_in_a_pool(tmp_path, threads):
    model, tokenizer = classifier("Sequence"), tiny_tokenizer()
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    chat = [{"role": "user", "content": "2 + 2?"}, {"role": "assistant", "content": "4"}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    lora = adapted(model, r=4, target_modules=["q_proj", "up_proj"])
    with open_engine(tmp_path, max_adapters=1) as engine, open_pool(tmp_path, 2) as pool:
        engine.load_adapter("a", lora)
        for name, each in ((None, model), ("a", lora)):
            (found,) = engine.value(chat, adapter=name)
            assert found.reward == pytest.approx(each(ids).logits.item(), abs=1e-4)
        assert pool.value(PROMPTS, COMPLETIONS) == engine.value(PROMPTS, COMPLETIONS)


def test_a_live_model_has_the_head_that_it_holds_whatever_its_checkpoint_had(w0, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    critic = transformers.AutoModelForTokenClassification.from_pretrained(tmp_path, num_labels=1)
    with open_engine(critic) as engine:
        assert set(engine.checksums()) >= {"score.weight", "score.bias"}
    with open_engine(w0) as engine, pytest.raises(WeightError, match=r"score\.weight"):
        engine.update_weights(critic)


def test_a_call_for_the_other_head_is_refused_by_name(w0):
    critic, pair = train.align(classifier("Token")), ([[1]], [[2]])
    with open_engine(critic, max_model_len=8) as engine, open_engine(w0) as policy:
        for call, named in [
            (lambda: engine.generate([[1]]), "call engine.value"),
            (lambda: engine.logprob(*pair), "call engine.value"),
            (lambda: train.logprob(critic, *pair), "call train.value"),
            (lambda: critic(torch.tensor([[1]])), "train.value"),
            (lambda: policy.value(*pair), "needs a reward or value model"),
            (lambda: train.value(train.align(tiny_model()), *pair), "needs a reward or value"),
            (lambda: engine.value([[1] * 8]), "no room for the reward within max_model_len=8"),
        ]:
            with pytest.raises(RequestError, match=named):
                call()
    with pytest.raises(ModelError, match="num_labels=1, not 3"):
        open_engine(classifier("Sequence", num_labels=3))
    with pytest.raises(ModelError, match="neither drafts"):
        open_engine(w0, speculation=critic)


def holding(**children):
    return nn.ModuleDict(children)


def with_attribute(policy, name, child):
    setattr(policy, name, child)
    return policy


def critic_and_its_backbone(policy):
    critic = classifier("Sequence")
    return holding(value_model=critic, policy=policy, critic_backbone=critic.model)


def mlp():
    return nn.Sequential(nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, 1))


@pytest.mark.parametrize(
    "attach",
    [
        lambda policy: with_attribute(policy, "critic", mlp()),
        lambda policy: holding(module=holding(actor=policy, head=nn.Linear(64, 1))),
        critic_and_its_backbone,
        lambda policy: holding(pretrained_model=policy, v_head=mlp()).state_dict(),
        lambda policy: iter(with_attribute(policy, "value_head", mlp()).named_parameters()),
    ],
)
def test_an_update_leaves_a_value_head_out(attach, w0, w1):
    with open_engine(w0) as engine:
        engine.update_weights(attach(copy.deepcopy(w1)))
        assert engine.checksums() == rollout.checksums(w1, torch.float32)


def test_an_engine_starts_from_such_a_policy_and_refuses_all_else_beside_it(w0):
    with open_engine(critic_and_its_backbone(w0)) as engine:
        with pytest.raises(WeightError, match=r"prefix\.weight"):
            engine.update_weights(holding(policy=tiny_model(1), prefix=nn.Linear(64, 2)))
        assert probe(engine) == fresh_probe(w0)
