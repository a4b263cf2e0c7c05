"""Sampling, scoring and control in vLLM's dialect, beside the same calls in process."""

import base64
import io

import numpy as np
import pytest
import torch

from rollout import SamplingParams, checksums
from tests.server.serving import choice_traced, sampling, serving, until
from tests.tiny import open_engine, random_ids, tiny_model, trace
from tests.variants import MOE

GENERATE = "/inference/v1/generate"
PROMPT = random_ids(9)
ENDLESS = {"token_ids": PROMPT, "sampling_params": {"ignore_eos": True, "logprobs": 0}}


def generate(http, **params):
    return http.ok(GENERATE, token_ids=PROMPT, sampling_params={"logprobs": 0} | params)


def test_samples_have_every_bit_and_both_names_for_a_token(http, served):
    settings = {"n": 2, "seed": 3, "temperature": 0.7, "top_p": 0.9, "max_tokens": 6}
    wanted = served.generate(PROMPT, SamplingParams(**settings, top_logprobs=2))
    stray = {"skip_special_tokens": False, "return_token_ids": True, "top_k": -1, "output_kind": 2}
    reply = generate(http, **settings, **stray, logprobs=2)
    assert list(map(choice_traced, reply["choices"])) == trace(wanted)
    assert reply["usage"]["total_tokens"] == 9 + 12
    for choice, rollout in zip(reply["choices"], wanted, strict=True):
        assert (choice["finish_reason"], choice["sampling_mask"]) == ("length", None)
        assert choice["weight_versions"] == [{"version": "0", "start": 0, "end": 6}]
        for at, entry in enumerate(choice["logprobs"]["content"]):
            assert entry["token"] == f"token_id:{entry['token_id']}"
            tops = sorted(entry["top_logprobs"], key=lambda each: each["rank"])[:2]
            assert [each["token_id"] for each in tops] == rollout.top_ids[at].tolist()
            assert [each["logprob"] for each in tops] == rollout.top_logprobs[at].tolist()


def test_prompt_logprobs_are_untempered_and_begin_with_the_own_token(http, served):
    greedy = served.generate(PROMPT, SamplingParams(temperature=0, max_tokens=1))[0].token_ids
    ids, params = PROMPT + greedy, {"max_tokens": 1, "temperature": 0.5, "prompt_logprobs": 2}
    (score,) = served.logprob([ids[:1]], [ids[1:]], top_logprobs=2)
    first, *rest = found = http.ok(GENERATE, token_ids=ids, sampling_params=params)[
        "prompt_logprobs"
    ]
    assert (first, [int(next(iter(each))) for each in rest]) == (None, ids[1:])
    own = [next(iter(each.values())) for each in rest]
    assert [each["logprob"] for each in own] == score.logprobs
    assert (own[0]["rank"], own[-1]["rank"]) == (3, 1)
    for each, top in zip(rest, score.top_ids.tolist(), strict=True):
        assert [each[str(token)]["rank"] for token in top] == [1, 2]
    (choice,) = http.ok("/v1/completions", prompt=ids, **params)["choices"]
    assert choice["prompt_logprobs"] == found


def test_the_flags_for_processed_logprobs_and_masks(served):
    settings = {"seed": 1, "max_tokens": 4, "top_k": 2}
    params = SamplingParams(**settings, logprob_mode="filtered", return_mask=True)
    (wanted,) = served.generate(PROMPT, params)
    flags = {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}
    with serving(served, **flags) as http:
        config = http.get("/server_info?config_format=json").json()["vllm_config"]
        assert flags.items() <= config["model_config"].items()
        (choice,) = generate(http, **settings, logprobs=3)["choices"]
        assert [choice_traced(choice)] == trace([wanted])
        assert choice["sampling_mask"] == [each.tolist() for each in wanted.mask]
        assert {len(each["top_logprobs"]) for each in choice["logprobs"]["content"]} == {2}
        (choice,) = http.ok("/v1/completions", prompt=PROMPT, **settings, logprobs=0)["choices"]
        assert choice["logprobs"]["token_logprobs"] == wanted.logprobs
        assert generate(http, max_tokens=1)["choices"][0]["sampling_mask"] is None
        reply = http.ok("/generate", **sampling(PROMPT, sampling_seed=1, max_new_tokens=4, top_k=2))
        ids = np.frombuffer(base64.b64decode(reply["meta_info"]["top_p_token_ids"]), "<i4")
        assert np.array_equal(ids.reshape(4, 2), list(wanted.mask))


def test_structured_outputs(http):
    for grammar in ({"regex": "ab"}, {"choice": ["ab"]}):
        (choice,) = http.ok("/v1/completions", prompt="a", structured_outputs=grammar)["choices"]
        assert choice["text"] == "ab"


def test_routed_experts():
    with (
        open_engine(tiny_model(0, "mixtral", **MOE)) as engine,
        serving(engine, enable_return_routed_experts=True) as http,
    ):
        (choice,) = generate(http, seed=0, max_tokens=3, routed_experts_prompt_start=2)["choices"]
        assert (
            "routed_experts"
            in http.ok("/generate", **sampling(PROMPT, max_new_tokens=1))["meta_info"]
        )
        (wanted,) = engine.generate(
            PROMPT, SamplingParams(seed=0, max_tokens=3, return_experts=True)
        )
    experts = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    assert np.array_equal(experts, wanted.experts[2:])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/abort_requests", {"request_ids": ["mine"]}),
        ("/abort_requests", {}),
        ("/pause", {}),
        ("/sleep", {}),
    ],
)
def test_an_abort_answers_with_the_output_so_far(http, served, background, path, body):
    before = served.stats()["generated_tokens"]
    waiting = background(http.ok, GENERATE, **ENDLESS, request_id="mine")
    until(lambda: served.stats()["generated_tokens"] > before)
    served.pause()
    http.ok("/abort_requests", request_ids=["another"])
    assert served.stats()["running"] == 1
    http.ok(path, **body)
    (choice,) = waiting.result()["choices"]
    http.ok("/wake_up"), http.ok("/resume")
    assert (choice["finish_reason"], bool(choice["token_ids"])) == ("abort", True)


def test_a_kept_sample_goes_on_with_the_new_weights_alone(w0, w1, tmp_path, background):
    w1.save_pretrained(tmp_path)
    with open_engine(w0) as engine, serving(engine) as http:
        waiting = background(http.ok, GENERATE, **ENDLESS)
        until(lambda: engine.stats()["generated_tokens"])
        assert http.ok("/pause?mode=keep&clear_cache=false")["status"] == "paused"
        assert http.get("/is_paused").json() == {"is_paused": True}
        old = engine.stats()["generated_tokens"]
        http.ok("/update_weights", weight_dir=str(tmp_path))
        http.ok("/reset_prefix_cache", reset_running_requests=True), http.ok("/resume")
        assert http.get("/is_paused").json() == {"is_paused": False}
        until(lambda: engine.stats()["generated_tokens"] > old)
        http.ok("/abort_requests")
        (choice,) = waiting.result()["choices"]
        ids, logprobs = choice_traced(choice)
        assert choice["weight_versions"] == [
            {"version": "0", "start": 0, "end": old},
            {"version": "1", "start": old, "end": len(ids)},
        ]
        assert engine.logprob([PROMPT + ids[:old]], [ids[old:]])[0].logprobs == logprobs[old:]


def test_sleep_at_both_levels(w0, w1, tmp_path):
    w1.save_pretrained(tmp_path)
    with open_engine(w0) as engine, serving(engine) as http:
        before = generate(http, seed=0, max_tokens=3)["choices"]
        http.ok("/sleep?level=1")
        assert http.get("/is_sleeping").json() == {"is_sleeping": True}
        assert http.ok("/wake_up?tags=weights&tags=kv_cache")["status"] == "awake"
        assert generate(http, seed=0, max_tokens=3)["choices"] == before

        http.ok("/sleep?level=2")
        assert http.ok("/wake_up?tags=weights")["status"] == "sleeping"
        assert engine.stats()["missing_weights"]
        http.ok("/update_weights", weight_dir=str(tmp_path))
        http.ok("/wake_up?tags=kv_cache")
        assert http.get("/is_sleeping").json() == {"is_sleeping": False}
        assert engine.checksums() == checksums(w1, torch.float32)
        assert generate(http, seed=0, max_tokens=3)["choices"][0]["finish_reason"] == "length"


def test_a_pickled_checkpoint_is_not_read(http, served, w1, tmp_path):
    torch.save(w1.state_dict(), tmp_path / "pytorch_model.bin")
    assert "a pickle" in http.refused(400, "/update_weights", weight_dir=str(tmp_path))
    assert served.version == 0


def test_a_server_on_a_cpu_joins_no_group(served):
    info = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
    with serving(served, device="cpu") as http:
        assert "GPU" in http.refused(400, "/init_weight_transfer_engine", init_info=info)
