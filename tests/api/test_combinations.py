"""The one random test that combines features. A new feature joins `settings` or `play`.

Each rollout must equal the same request run alone, on an engine with no cache, graph or drafter.
Drafts are chosen as they ship, from step times that are given rather than measured.
"""

import copy
import random
from collections import Counter
from dataclasses import replace

import pytest

from rollout import SamplingParams, train
from rollout.engine.execution.step_output import StepOutput
from tests.api.test_adapters import adapted
from tests.api.test_grammar import CHOICES, REGEX, SCHEMA, SOMETIMES_TOO_WIDE
from tests.drafters import fixed_costs
from tests.heads import good_head, guessable_model
from tests.tiny import (
    EOS,
    advance,
    ids_of,
    open_engine,
    random_ids,
    slow,
    steps_to_a_turn,
    tiny_tokenizer,
)
from tests.variants import variant_model

PROMPTS = [
    *(random_ids(190)[:length] for length in (2, 60, 64, 125, 190)),
    "aaaaaaaaaaaaaaaa",
    [{"role": "user", "content": [{"type": "text", "text": "héllo"}]}],
]
CHOICES_BY_FEATURE = [
    [{"temperature": 0}, {"temperature": 0.3}, {"top_k": 3}, {"top_p": 0.7, "min_p": 0.05}],
    [{"repetition_penalty": 1.3}, {"frequency_penalty": -0.4, "presence_penalty": 0.2}],
    [{"logit_bias": {7: 4.0, 64: 5.0, EOS: -3.0}}],
    [{"stop": ["a", "an", "s>!", "é"]}, {"stop_token_ids": range(100, 272, 9)}],
    [
        *({"json_schema": each} for each in (SCHEMA, SOMETIMES_TOO_WIDE)),
        *({"regex": each} for each in (REGEX, "(ab|a){30}")),
        {"choices": CHOICES},
        {"min_tokens": 9, "ignore_eos": True},
    ],
    [{"thinking_budget": 4, "thinking_tokens": tokens} for tokens in ((7, 8), (None, 8))],
    [{"adapter": "a"}, {"adapter": "b"}],
    [
        {"top_logprobs": 3, "logprob_token_ids": [4, 9]},
        {"top_logprobs": 2},
        {"logprob_mode": "filtered"},
    ],
    [{"return_mask": True}],
]
MORE_FAMILIES = [
    (0, "qwen3", "suffix", {"weight_dtype": "fp8"}),
    (2, "qwen3-moe-some-layers", "model", {"vocab_limit": 270}),
    (1, "smollm3", "suffix", {"kv_dtype": "fp8"}),
    (1, "olmo3", "head", {"weight_dtype": "fp8"}),
    (1, "granite", "suffix", {}),
    (1, "ministral", "suffix", {}),
    (1, "ministral3", "suffix", {"kv_dtype": "fp8"}),
    (1, "phi4-mini", "suffix", {}),
    (1, "glm4", "suffix", {"kv_dtype": "fp8", "weight_dtype": "fp8"}),
    (2, "qwen2-moe", "suffix", {"weight_dtype": "fp8"}),
    (2, "glm4.5", "model", {"kv_dtype": "fp8"}),
    (1, "deepseek-v3", "suffix", {}),
    (3, "glm4.7-flash", "head", {}),
    (1, "deepseek-v3", "suffix", {"weight_dtype": "fp8"}),
    (1, "gemma4", "suffix", {}),
    (1, "gemma4-moe", "suffix", {"weight_dtype": "fp8"}),
    (3, "gemma4-moe", "head", {}),
    (1, "gpt-oss", "suffix", {"kv_dtype": "fp8"}),
    (3, "gpt-oss", "head", {}),
    (1, "nemotron-h", "suffix", {"kv_dtype": "fp8"}),
    (3, "nemotron3", "head", {"weight_dtype": "fp8"}),
]


def settings(rng, has_experts):
    chosen = {"n": rng.randint(1, 3), "seed": rng.randrange(3), "max_tokens": rng.choice([9, 40])}
    for choices in CHOICES_BY_FEATURE:
        chosen |= rng.choice(choices) if rng.random() < 0.35 else {}
    return SamplingParams(**chosen, return_experts=has_experts and rng.random() < 0.3)


def play(engine, rng, policies, adapters, has_experts):
    """Returns each request's prompt, settings, stream and handle."""
    requests = []
    engine.pause()
    for nth in range(30):
        if not requests or rng.random() < 0.6:  # Or one comes again, which gives drafts that hold.
            prompt, params = rng.choice(PROMPTS), settings(rng, has_experts)
        if nth % 3 == 2 and (ended := [each for *_, each in requests if each.done()]):
            last = ended[-1].result()[0]
            turn = [*last.prompt_ids, *last.token_ids, 5, 6][:300]  # The next of an episode.
            requests.append((turn, params, None, engine.submit(turn, params)))
        request = engine.submit(prompt, params, priority=nth % 4 // 3 - nth % 7 // 6)
        requests.append((prompt, params, request.stream() if rng.random() < 0.4 else None, request))
        advance(engine, *rng.choice([(1, 1), (5, 1), (3, 4), (40, 1), (20, 7)]))
        match rng.randrange(12):
            case 0:  # The same weights again, in flight: everything is computed again.
                engine.update_weights(policies[engine.version % 2], version=engine.version + 2)
            case 1:
                engine.pause("wait")
                engine.update_weights(policies[(engine.version + 1) % 2])
            case 2:
                engine.load_adapter("a", adapters["a"], version=0)
            case 3:
                engine.sleep(), engine.wake()
            case 4:
                rng.choice(requests)[-1].abort()
    engine.resume()
    return requests


@pytest.mark.filterwarnings("ignore:penalties and logit_bias")
@pytest.mark.parametrize(
    ("seed", "variant", "drafter", "arithmetic"),
    [
        (1, "gemma3", "suffix", {"kv_dtype": "fp8"}),
        (2, "moonlight", "model", {"vocab_limit": 270}),
        (3, "qwen3.5-moe", "head", {"kv_dtype": "fp8", "weight_dtype": "fp8"}),
        *(slow(*each) for each in MORE_FAMILIES),
    ],
)
def test_each_rollout_equals_the_same_request_alone(
    device, seed, variant, drafter, arithmetic, monkeypatch
):
    pytest.importorskip("llguidance")
    monkeypatch.setattr(StepOutput, "is_ready", lambda self: False)  # A step stays in flight.
    policies = [
        (guessable_model if drafter == "head" else variant_model)(variant, each) for each in (0, 1)
    ]
    targets = {
        "target_modules": ["q_proj", "o_proj", "in_proj_qkv", "in_proj_a", "q_b_proj", "in_proj"]
    }
    adapters = {name: adapted(policies[0], at, r=4, **targets) for at, name in enumerate("ab")}
    common = {"tokenizer": tiny_tokenizer(), "max_adapters": 2, **arithmetic}

    def start(model, **options):
        engine = open_engine(model, device, **common, **options)
        for name, adapter in adapters.items():
            engine.load_adapter(name, adapter)
        return engine

    if drafter == "model":
        drafter = copy.deepcopy(policies[0])
        del drafter.model.layers[1:]
        drafter.config.num_hidden_layers = 1
    elif drafter == "head":
        drafter = good_head(policies[0])
    tight = {"kv_tokens": 384, "max_running": 6, "max_step_tokens": 50, "speculation": drafter}
    with fixed_costs(), start(policies[0], **tight, host_kv=(seed > 0) << 20) as engine:
        has_experts = any("experts" in name for name in policies[0].state_dict())
        requests = play(engine, random.Random(seed), policies, adapters, has_experts)
        results = [request.result() for *_, request in requests]
        stats = engine.stats()
        model = train.align(copy.deepcopy(policies[engine.version % 2]).to(device), like=engine)
        check_scores(engine, model, [params for _, params, *_ in requests], results)
    assert min(stats["preemptions"], stats["cached_tokens"]) > 0
    assert (stats["restored_tokens"] > 0) == (seed > 0)
    assert stats["drafted_tokens"] > stats["accepted_tokens"] > 0

    plain = {"max_running": 1, "prefix_cache": False, "cuda_graphs": False, "max_model_len": 384}
    endings, known = Counter(), {}
    with (
        steps_to_a_turn(1),
        start(policies[0], **plain) as even,
        start(policies[1], **plain) as odd,
    ):
        for (prompt, params, stream, _), rollouts in zip(requests, results, strict=True):
            deltas = list(stream or ())
            for rollout in rollouts:
                check(rollout, prompt, params, (even, odd), known)
                own = [each for each in deltas if each.sample_index == rollout.sample_index]
                assert not stream or "".join(each.text for each in own) == rollout.text
                assert not stream or [x for e in own for x in e.logprobs] == rollout.logprobs
                endings[rollout.finish_reason, type(rollout.stop_reason)] += 1
    assert {("stop", int), ("stop", str), ("length", type(None))} <= endings.keys()


def check_scores(engine, model, all_params, results):
    """The engine, and a trainer that shares their prefixes, score the base model's rollouts."""
    rollouts = [
        each
        for params, some in zip(all_params, results, strict=True)
        for each in some
        if (params.temperature or 1, params.logprob_mode, params.adapter) == (1, "tempered", None)
        and {version % 2 for version in each.versions} == {engine.version % 2}
    ]
    ids = [[[token, 4] for token in each.token_ids] for each in rollouts]
    scores = engine.logprob(*ids_of(rollouts), logprob_token_ids=ids)
    outputs = train.forward(model, *ids_of(rollouts), logprob_token_ids=ids)
    assert len(rollouts) > 3
    for rollout, score, ours in zip(rollouts, scores, outputs.chosen_logprobs, strict=True):
        assert ours.tolist() == score.chosen_logprobs.tolist()
        assert ours[:, 0].tolist() == rollout.logprobs


def check(rollout, prompt, params, engines, known):
    """A request that was queued through a drain runs wholly on the later weights. `known` has what
    the requests that were checked before gave alone."""
    (parity,) = {version % 2 for version in rollout.versions} or {0}
    one = replace(params, n=1, first_sample=rollout.sample_index)
    if (key := repr((parity, prompt, one))) not in known:
        (known[key],) = engines[parity].generate([prompt], one)
    alone = known[key]
    if rollout.finish_reason == "abort":
        count = len(rollout.token_ids)
        assert rollout.token_ids == alone.token_ids[:count]
        assert rollout.logprobs == alone.logprobs[:count]
    else:
        assert rollout == replace(alone, versions=rollout.versions)
