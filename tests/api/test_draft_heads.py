"""Draft heads compute what their definitions say, and none changes a bit."""

import copy
import json
from dataclasses import replace

import pytest
import torch

from rollout import EnginePool, ModelError, SamplingParams, WeightError
from rollout.engine.execution import scratch
from rollout.engine.execution.draft_batch import DraftBatch
from rollout.engine.execution.head_runner import HeadRunner
from rollout.engine.execution.step_output import StepOutput
from tests.heads import Eagle3, Mtp, good_head, guessable_model, reference_logits, widths
from tests.tiny import VOCAB, advance, open_engine, random_ids, slow, steps_to_a_turn, tiny_model

PUBLISHED = {
    "mtp": (Mtp, "qwen3.5"),
    "mtp-moe": (Mtp, "qwen3.5-moe"),
    "eagle3": (Eagle3, False),
    "speculators": (Eagle3, True),
}
PROMPTS = [random_ids(n) for n in (1, 60, 64, 130)]
PARAMS = [
    SamplingParams(n=2, seed=0, max_tokens=150, top_logprobs=2),
    SamplingParams(n=2, seed=1, max_tokens=70, frequency_penalty=0.3, top_p=0.9, return_mask=True),
    SamplingParams(n=2, seed=2, max_tokens=90, stop_token_ids=range(8), min_tokens=11),
    SamplingParams(n=2, seed=3, max_tokens=33, temperature=0.5, stop_token_ids=range(100, 110)),
]


@pytest.fixture
def guesses(monkeypatch):
    """Each step's (sequence's tokens so far as a length, drafts, logits), for a batch of one."""
    seen, logits, own_logits, propose = [], [], HeadRunner.logits, DraftBatch.propose

    def spy(batch, width):
        logits.clear()
        propose(batch, width)
        row, own = batch._scratch.entries[0], batch._scratch
        length = int(own.places[own.cursors[0, row], 0]) + 1
        seen.append((length, own.chain[1:width, row, 2].tolist(), torch.cat(logits).cpu()))

    monkeypatch.setattr(
        HeadRunner, "logits", lambda *a: logits.append(own_logits(*a)) or logits[-1]
    )
    monkeypatch.setattr(DraftBatch, "propose", spy)
    return seen


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_head_matches_its_definition(device, name, tmp_path, guesses):
    """After chunked prefill, a prefix hit from the host tier, plain steps, and a sleep."""
    kind, form = PUBLISHED[name]
    head, prompt = kind(tmp_path, form), random_ids(150)
    params = SamplingParams(seed=0, max_tokens=9)
    options = {"kv_tokens": 192, "host_kv": 1 << 22, "max_step_tokens": 50, "cuda_graphs": False}
    options |= {"speculation": head.speculation, "dtype": "float32"}
    with open_engine(head.folder, device, **options) as engine, steps_to_a_turn(1):
        with widths(1):
            (first,) = engine.generate([prompt[:100]], params)
            prompt = first.prompt_ids + first.token_ids + prompt[109:]
            engine.generate([random_ids(180)], params)
        with widths(4):
            engine.pause()
            request = engine.submit(prompt, params)
            advance(engine, 6)
            engine.sleep(), engine.wake(), engine.resume()
            (rollout,) = request.result()
        assert min(rollout.cached_tokens, engine.stats()["restored_tokens"]) >= 64
    assert len(guesses) >= 4
    for length, drafts, logits in guesses[:5] + guesses[-3:-2]:
        expected = reference_logits(head, (prompt + rollout.token_ids)[:length], drafts[:-1])
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
        assert set(drafts) <= set(head.ids.tolist())


@pytest.fixture(scope="module", params=["qwen3", slow("qwen3.5-moe")])
def policy(request):
    return guessable_model(request.param)


def results(engine, policy):
    has_experts = "moe" in policy.config.model_type
    params = [*PARAMS[:-1], replace(PARAMS[-1], return_experts=has_experts)]
    return engine.generate(PROMPTS, params)


@pytest.fixture(scope="module")
def plain(policy, device):
    with open_engine(policy, device) as engine:
        return results(engine, policy)


@pytest.mark.gate
def test_no_head_changes_a_bit(policy, device, plain, monkeypatch):
    monkeypatch.setattr(StepOutput, "is_ready", lambda self: False)  # A turn stays in flight.
    monkeypatch.setattr(scratch, "DRAFT_VOCABULARY", 200)
    head, tight = good_head(policy), {"kv_tokens": 512, "max_step_tokens": 70}
    with open_engine(policy, device, speculation=head, **tight) as engine:
        with widths(1, 2, 4, 8), steps_to_a_turn(3):
            assert results(engine, policy) == plain
        stats = engine.stats()
        assert stats["accepted_tokens"] > 50
        assert stats["preemptions"] > 0

        stale = good_head(guessable_model("qwen3", 1)).checkpoint()
        broken = {name: each * torch.nan for name, each in stale.items()}
        huge = {name: each * -1e20 for name, each in stale.items()}
        engine.pause()
        requests = [*map(engine.submit, PROMPTS[1:3], PARAMS[1:3])]
        with widths(3):
            for source in (broken, head, huge, stale):
                advance(engine, 4, 2)
                engine.update_draft_weights(source)
            engine.resume()
            found = [each for request in requests for each in request.result()]
        assert found == [replace(each, prompt_index=0) for each in plain[2:6]]
        assert engine.version == 0


@pytest.mark.gate
def test_a_guess_that_the_policy_turns_into_nan_harms_no_token_before_it(policy, device):
    """The bias keeps the policy from drawing these ids, and a head does not know of it."""
    model, banned = copy.deepcopy(policy), range(100, VOCAB)
    model.get_input_embeddings().weight.data[banned] = torch.nan
    params = SamplingParams(n=3, seed=0, max_tokens=80, logit_bias=dict.fromkeys(banned, -100))
    with open_engine(model, device) as engine:
        expected = engine.generate([[1]], params)
    assert {each.finish_reason for each in expected} == {"length"}
    with open_engine(model, device, speculation=good_head(model)) as engine, widths(4):
        assert engine.generate([[1]], params) == expected
        assert engine.stats()["accepted_tokens"] > 0


def test_a_head_that_has_the_policys_logits_is_never_wrong(device):
    """So it draws with the policy's noise and filters, and the widths follow its success."""
    model = tiny_model(num_hidden_layers=1)
    for each in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj):
        each.weight.data.zero_()
    head = good_head(model, spread=0, state_share=0)
    params = SamplingParams(n=3, seed=0, max_tokens=1 + 4 * 70, top_k=30, temperature=1.3)
    with open_engine(model, device, speculation=head, dtype="float32") as engine, widths(4):
        engine.generate([[1]], params)
        stats = engine.stats()
    assert stats["accepted_tokens"] == stats["drafted_tokens"] == 3 * 3 * 70


def test_its_vocabulary_follows_what_the_policy_draws(device, monkeypatch):
    monkeypatch.setattr(scratch, "DRAFT_VOCABULARY", 32)
    model = guessable_model("qwen3")
    favoured = dict.fromkeys(range(250, VOCAB), 99)
    # Long enough for the list to be chosen again, however far the device runs ahead of the host.
    params = SamplingParams(n=8, seed=0, max_tokens=200, logit_bias=favoured)
    with open_engine(model, device, speculation=good_head(model)) as engine, widths(2):
        engine.generate([[1]], params)
        ids = engine._loop.call(lambda core: core.worker.policy.head.scratch.ids.tolist())
        assert engine.stats()["accepted_tokens"] > 200
    assert sum(each >= 250 for each in ids) > 15


def test_top_k_may_exceed_its_vocabulary(device, monkeypatch):
    monkeypatch.setattr(scratch, "DRAFT_VOCABULARY", 32)
    model, params = guessable_model("qwen3"), SamplingParams(n=2, seed=0, max_tokens=20, top_k=33)
    with open_engine(model, device) as engine:
        expected = engine.generate([[1]], params)
    with open_engine(model, device, speculation=good_head(model)) as engine, widths(2):
        assert engine.generate([[1]], params) == expected
        assert engine.stats()["drafted_tokens"] > 0


def test_a_pool_and_its_replacements_have_the_latest_head(threads):
    model, params = guessable_model("qwen3"), SamplingParams(n=4, seed=0, max_tokens=20)
    useless = good_head(model)
    useless.weights[2].data.fill_(torch.nan)

    def accepted():
        before = pool.stats()["accepted_tokens"]
        assert pool.generate([[1]], params) == expected
        return pool.stats()["accepted_tokens"] - before

    with open_engine(model) as engine:
        expected = engine.generate([[1]], params)
    with EnginePool(model, speculation=useless, device="cpu", kv_tokens=1024) as pool, widths(3):
        assert accepted() < 15
        pool.update_draft_weights(good_head(model))
        assert accepted() > 25
        pool._loop.batcher.replicas[0].kill("a test")
        assert accepted() > 25


def test_what_does_not_fit_is_refused_by_name(w0, tmp_path):
    def changed(**settings):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(config | settings))
        return eagle.policy, tmp_path

    eagle = Eagle3(tmp_path, False)
    config, hybrid = json.loads((tmp_path / "config.json").read_text()), guessable_model("qwen3.5")
    hybrid.save_pretrained(tmp_path / "hybrid")
    for cause, make in {
        "came from no checkpoint": lambda: (hybrid, "mtp"),
        "has no mtp.* tensors": lambda: (tmp_path / "hybrid", "mtp"),
        "hidden_size is 64, and the policy's 32": lambda: (
            tiny_model(hidden_size=32),
            good_head(w0),
        ),
        "it reads layer 9": lambda: changed(eagle_aux_hidden_state_layer_ids=[1, 2, 9]),
        "must be one layer": lambda: changed(num_hidden_layers=2),
        "sets fc_norm": lambda: changed(fc_norm=True),
        "wrong shapes": lambda: changed(intermediate_size=88),
        "ids outside": lambda: (tiny_model(vocab_size=200, num_hidden_layers=8), changed()[1]),
    }.items():
        model, speculation = make()
        with pytest.raises(ModelError, match=cause):
            open_engine(model, speculation=speculation)
    with open_engine(w0) as engine, pytest.raises(WeightError, match="no draft head"):
        engine.update_draft_weights(w0)
    with open_engine(w0, speculation=good_head(w0)) as engine:
        for source, cause in ((w0, "unknown names"), ({}, "missing names"), (3, "come from")):
            with pytest.raises(WeightError, match=cause):
                engine.update_draft_weights(source)
