"""A draft head learns what the engine then runs, and leaves the policy alone."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from rollout import ModelError, RequestError, SamplingParams, train
from tests.heads import Mtp, reference_logits, widths
from tests.tiny import open_engine, random_ids, tiny_model


@pytest.mark.parametrize("variant", ["qwen3.5", "qwen3.5-moe"])
def test_its_loss_is_that_of_the_mtp_layer_unrolled(variant, tmp_path):
    reference = Mtp(tmp_path, variant)
    model = train.align(AutoModelForCausalLM.from_pretrained(tmp_path))
    with open_engine(model) as engine:
        params = [SamplingParams(seed=0, max_tokens=n) for n in (4, 2)]
        rollouts = engine.generate([random_ids(5), random_ids(1)], params)
    by_depth = [[], []]
    for each in rollouts:
        ids = each.prompt_ids + each.token_ids
        wanted = (reference.policy(torch.tensor([ids])).logits[0] / 0.8).log_softmax(-1)
        for known in range(len(each.prompt_ids) + 1, len(ids)):
            logits = reference_logits(reference, ids[:known], ids[known:-1][:1])
            for depth, own in enumerate((logits / 0.8).log_softmax(-1)):
                target = wanted[known - 1 + depth]
                by_depth[depth].append(target.exp() @ (target - own))
    first, second = (torch.stack(each).mean().item() for each in by_depth)
    loss = train.DraftHead(model, "mtp")(rollouts, temperature=0.8, depth=2)
    assert loss.item() == pytest.approx((first + 0.8 * second) / 1.8, rel=1e-4)


def test_it_learns_to_draft_and_survives_saving(device, tmp_path):
    model = train.align(tiny_model().to(device))
    model.model.embed_tokens.weight.data *= 10
    model.lm_head.weight.data *= 3
    state = torch.random.get_rng_state()
    head, prompts = train.DraftHead(model), [random_ids(4, seed) for seed in range(16)]
    optimizer = torch.optim.Adam(head.parameters(), lr=5e-3)

    def accepted(engine):
        before = engine.stats()["accepted_tokens"]
        engine.generate(prompts, SamplingParams(seed=99, max_tokens=12))
        return engine.stats()["accepted_tokens"] - before

    with open_engine(model, device, speculation=head) as engine, widths(3):
        untrained = accepted(engine)
        rollouts = engine.generate(prompts, SamplingParams(n=2, max_tokens=24))
        for _ in range(30):
            head(rollouts, depth=2).backward()
            optimizer.step(), optimizer.zero_grad()
        engine.update_draft_weights(head)
        assert accepted(engine) > 1.3 * untrained
    assert all(each.grad is None for each in model.parameters())
    assert torch.equal(state, torch.random.get_rng_state())

    head.save_pretrained(tmp_path)
    assert train.DraftHead(model, tmp_path)(rollouts) == head(rollouts)
    with open_engine(model, device, speculation=tmp_path) as engine, widths(3):
        assert accepted(engine) > 1.3 * untrained


def test_kept_hidden_states_give_the_same_loss_without_running_the_policy(device):
    head = train.DraftHead(model := train.align(tiny_model().to(device)))
    with open_engine(model, device) as engine:
        params = [SamplingParams(max_tokens=n, ignore_eos=True) for n in (5, 1, 9, 1)]
        rollouts = engine.generate([random_ids(n) for n in (3, 4, 1, 1)], params)
    rollouts[1::2] = (replace(each, token_ids=[]) for each in rollouts[1::2])  # As if aborted.
    states, wanted = head.hidden_states(rollouts), head(rollouts)
    assert wanted.item() == pytest.approx(head(rollouts[::2]).item(), rel=1e-2)
    model.register_forward_hook(lambda *_: pytest.fail("the policy ran"))
    assert head(rollouts, hidden_states=[each.cpu() for each in states]) == wanted
    for wrong, cause in (
        (states[::-1], "of these same rollouts"),
        (states[1:], "of these same rollouts"),
        ([None] * 4, "must be tensors"),
        ([each.float().cpu().numpy() for each in states], "must be tensors"),
        ([each.double() for each in states], "in bfloat16, float16 or float32"),
        ([each.to(torch.float8_e4m3fn) for each in states], "in bfloat16, float16 or float32"),
    ):
        with pytest.raises(RequestError, match=cause):
            head(rollouts, hidden_states=wrong)


def test_bad_input_is_refused(w0, tmp_path):
    head = train.DraftHead(model := train.align(tiny_model()))
    for rollouts, options, cause in (
        ([], {}, "no sampled token"),
        ([[1, 2]], {}, "not list"),
        ([], {"depth": 8}, "from 1 to 7"),
    ):
        with pytest.raises(RequestError, match=cause):
            head(rollouts, **options)
    w0.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="is neither"):
        train.DraftHead(model, tmp_path)
