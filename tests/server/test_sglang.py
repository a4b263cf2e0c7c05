"""Sampling, scoring and control in SGLang's dialect, beside the same calls in process."""

import asyncio
import base64
import json
import resource
from itertools import pairwise

import numpy as np
import pytest
import torch

from rollout import SamplingParams, checksums
from tests.server.serving import ABC, sampling, serving, traced, until
from tests.tiny import EOS, advance, open_engine, random_ids, tiny_model, trace
from tests.variants import MOE

PROMPT = random_ids(9)
ENDLESS = sampling(PROMPT, sampling_seed=3, max_new_tokens=None, ignore_eos=True)


def entries(logprobs, ids):
    return [[logprob, token, None] for logprob, token in zip(logprobs, ids, strict=True)]


def test_what_slime_and_areal_send_is_answered_in_every_bit(http, served):
    shared = {"temperature": 0.7, "top_p": 0.9, "max_new_tokens": 12, "sampling_seed": 5}
    slime = {"top_k": -1, "stop": None, "stop_token_ids": None, "no_stop_trim": True}
    slime |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    areal = {"top_k": 10**8, "stop_token_ids": [], "ignore_eos": False, "frequency_penalty": 0.0}
    (wanted,) = served.generate(
        PROMPT, SamplingParams(temperature=0.7, top_p=0.9, max_tokens=12, seed=5)
    )
    for own, rest in ((slime, {}), (areal, {"image_data": [], "stream": False})):
        reply = http.ok("/generate", **sampling(PROMPT, **shared, **own), **rest, rid="a")
        assert [traced(reply)] == trace([wanted])
    assert reply["text"] == wanted.text
    assert reply["meta_info"].pop("cached_tokens") > 0
    assert reply["meta_info"] == {
        "id": "a",
        "finish_reason": {"type": "length", "length": 12},
        "prompt_tokens": 9,
        "completion_tokens": 12,
        "weight_version": "0",
        "output_token_versions": [0] * 12,
        "sampling_seed": 5,
        "input_token_logprobs": [],
        "output_token_logprobs": entries(wanted.logprobs, wanted.token_ids),
    }


def test_512_clients_at_once_get_what_calls_in_process_give(http, served):
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    prompts = [random_ids(1 + index % 7, index) for index in range(512)]

    async def client(seed, prompt):
        body = json.dumps(sampling(prompt, sampling_seed=seed, max_new_tokens=3))
        reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
        writer.write(
            f"POST /generate HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        response = await reader.read()
        writer.close()
        return traced(json.loads(response.partition(b"\r\n\r\n")[2]))

    async def clients():
        replies = asyncio.gather(*map(client, range(512), prompts))
        await asyncio.to_thread(until, lambda: served.stats()["waiting"] == 512)
        served.resume()
        return await replies

    served.pause()
    params = [SamplingParams(seed=seed, max_tokens=3) for seed in range(512)]
    assert asyncio.run(clients()) == trace(served.generate(prompts, params))


def test_unseeded_calls_differ_and_report_their_seeds(http):
    first, second = (http.ok("/generate", **sampling(PROMPT, max_new_tokens=8)) for _ in range(2))
    again = sampling(PROMPT, max_new_tokens=8, sampling_seed=first["meta_info"]["sampling_seed"])
    assert traced(http.ok("/generate", **again)) == traced(first)
    assert first["meta_info"]["sampling_seed"] != second["meta_info"]["sampling_seed"]


def test_scoring_and_tables_of_logprobs(http, served):
    tables = {"top_logprobs_num": 2, "token_ids_logprob": [7, 3]}
    params = SamplingParams(
        seed=0, temperature=0.8, max_tokens=4, top_logprobs=2, logprob_token_ids=[7, 3]
    )
    (wanted,) = served.generate(PROMPT, params)
    call = sampling(PROMPT, sampling_seed=0, temperature=0.8, max_new_tokens=4)
    drawn = http.ok("/generate", **call, **tables)["meta_info"]
    tops = list(map(entries, wanted.top_logprobs.tolist(), wanted.top_ids.tolist()))
    chosen = [entries(row, [7, 3]) for row in wanted.chosen_logprobs.tolist()]
    assert (drawn["output_top_logprobs"], drawn["output_token_ids_logprobs"]) == (tops, chosen)

    call = sampling(PROMPT + wanted.token_ids, temperature=0.8, max_new_tokens=0)
    for start in (0, 8):
        scored = http.ok("/generate", **call, **tables, logprob_start_len=start)["meta_info"]
        assert scored["input_token_logprobs"][0] == [None, PROMPT[start], None]
        assert scored["input_token_logprobs"][9 - start :] == drawn["output_token_logprobs"]
        assert scored["input_top_logprobs"][9 - start :] == tops
        assert scored["input_token_ids_logprobs"][9 - start :] == chosen
        assert scored["completion_tokens"] == 0
    assert "logprob_start_len" in http.refused(400, "/generate", **call, logprob_start_len=13)


@pytest.mark.parametrize(
    ("params", "text", "matched"),
    [
        ({}, "abc", EOS),
        ({"no_stop_trim": True, "skip_special_tokens": False}, "abc<e>", EOS),
        ({"stop": "bc"}, "a", "bc"),
        ({"stop": ["bc"], "no_stop_trim": True}, "abc", "bc"),
        ({"stop_token_ids": [66]}, "ab", 66),
    ],
)
def test_only_the_text_loses_its_stop(http, served, params, text, matched):
    reply = http.ok("/generate", text="Hi", sampling_params=params | ABC)
    assert reply["text"] == text
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": matched}
    assert served.tokenizer.decode(reply["output_ids"]).startswith("abc")


def test_each_event_of_a_stream_has_all_the_output_so_far(http, served):
    call = sampling(PROMPT, sampling_seed=2, max_new_tokens=30, ignore_eos=True)
    whole = http.ok("/generate", **call)
    served.pause()
    with http.stream("POST", "/generate", json=call | {"stream": True}) as response:
        lines = (line.removeprefix("data: ") for line in response.iter_lines() if line)
        advance(served, 3)
        first = json.loads(next(lines))
        served.resume()
        *_, last, end = lines
    assert first["meta_info"]["finish_reason"] is None
    assert traced(first) == tuple(each[: len(first["output_ids"])] for each in traced(whole))
    assert (traced(json.loads(last)), json.loads(last)["text"]) == (traced(whole), whole["text"])
    assert end == "[DONE]"


def test_routed_experts_and_a_model_without_a_tokenizer():
    with open_engine(tiny_model(0, "mixtral", **MOE)) as engine, serving(engine) as http:
        call = sampling(PROMPT, sampling_seed=0, max_new_tokens=3)
        reply = http.ok("/generate", **call, return_routed_experts=True)
        (wanted,) = engine.generate(
            PROMPT, SamplingParams(seed=0, max_tokens=3, return_experts=True)
        )
        experts = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), np.int32)
        assert np.array_equal(experts.reshape(9 + 3 - 1, 2, 3), wanted.experts)
        assert reply["text"] == ""
        assert "tokenizer" in http.refused(400, "/generate", text="Hi")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/abort_request", {"rid": "mine"}),
        ("/abort_request", {"abort_all": True}),
        ("/pause_generation", {}),
    ],
)
def test_an_abort_answers_with_the_output_so_far(http, served, background, path, body):
    before = served.stats()["generated_tokens"]
    waiting = background(http.ok, "/generate", **ENDLESS, rid="mine")
    until(lambda: served.stats()["generated_tokens"] > before)
    served.pause()
    http.ok("/abort_request", rid="another")
    assert served.stats()["running"] == 1
    http.ok(path, **body)
    reply = waiting.result()
    http.ok("/continue_generation")
    assert reply["meta_info"]["finish_reason"]["type"] == "abort"
    params = SamplingParams(seed=3, max_tokens=len(reply["output_ids"]), ignore_eos=True)
    assert [traced(reply)] == trace(served.generate(PROMPT, params))


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_request_lives_through_an_update_from_disk(w0, w1, tmp_path, background, mode):
    w1.save_pretrained(tmp_path)
    with open_engine(w0) as engine, serving(engine) as http:
        waiting = background(http.ok, "/generate", **ENDLESS)
        until(lambda: engine.stats()["generated_tokens"])
        http.ok("/pause_generation", mode=mode)
        old = engine.stats()["generated_tokens"]
        assert "nowhere" in http.refused(400, "/update_weights_from_disk", model_path="nowhere")
        http.ok("/update_weights_from_disk", model_path=str(tmp_path), weight_version="4")
        http.ok("/continue_generation")
        until(lambda: engine.stats()["generated_tokens"] > old)
        http.ok("/abort_request", abort_all=True)
        (ids, logprobs), meta = traced(waiting.result()), waiting.result()["meta_info"]
        assert meta["output_token_versions"] == [0] * old + [4] * (len(ids) - old)
        (score,) = engine.logprob([PROMPT + ids[:old]], [ids[old:]])
        assert (score.logprobs == logprobs[old:]) == (mode == "retract")


def test_memory_is_released_and_taken_back_by_tag(http, served):
    call = sampling(PROMPT, sampling_seed=0, max_new_tokens=4)
    before, digests = traced(http.ok("/generate", **call)), served.checksums()
    http.ok("/release_memory_occupation", tags=["kv_cache", "cuda_graph"])
    assert (served.stats()["asleep"], served.checksums()) == (True, digests)
    http.ok("/release_memory_occupation")
    with pytest.raises(RuntimeError, match="asleep"):
        served.checksums()
    assert http.get("/health_generate").status_code == 200
    http.ok("/resume_memory_occupation", tags=["weights"])
    assert (served.stats()["asleep"], served.checksums()) == (True, digests)
    http.ok("/resume_memory_occupation", tags=None)
    assert traced(http.ok("/generate", **call)) == before


def test_a_batch_is_answered_prompt_by_prompt(http, served):
    prompts = [PROMPT, [1, 2], [3, 4]]
    own = [{"sampling_seed": 1, "max_new_tokens": 4, "n": 2}, {"max_new_tokens": 0}]
    own.append({"sampling_seed": 2, "max_new_tokens": 3})
    call = {"input_ids": prompts, "sampling_params": own, "return_logprob": True}
    call |= {"logprob_start_len": [-1, 0, -1], "rid": ["a", "b", "c"]}
    params = [SamplingParams(seed=1, max_tokens=4, n=2), SamplingParams(seed=2, max_tokens=3)]
    wanted = trace(served.generate(prompts[::2], params))
    wanted.insert(2, ([], []))
    replies = http.ok("/generate", **call)
    assert list(map(traced, replies)) == wanted
    assert [each["meta_info"]["id"] for each in replies] == ["a", "a", "b", "c"]
    (score,) = served.logprob([[1]], [[2]])
    assert replies[2]["meta_info"]["input_token_logprobs"][1] == [*score.logprobs, 2, None]
    last = {each["index"]: traced(each) for each in http.events("/generate", **call)}
    assert last == dict(enumerate(wanted))


def test_equal_prompts_without_a_seed_get_seeds_of_their_own(http):
    replies = http.ok("/generate", text=["Hi", "Hi"], sampling_params={"max_new_tokens": 1})
    assert len({each["meta_info"]["sampling_seed"] for each in replies}) == 2
    choices = http.ok("/v1/completions", prompt=["Hi", "Hi"], max_tokens=1)["choices"]
    assert len({each["seed"] for each in choices}) == 2


def test_masks_come_with_logprobs_over_the_kept_ids(http, served):
    params = SamplingParams(
        seed=1, max_tokens=5, top_p=0.9, logprob_mode="filtered", return_mask=True
    )
    (wanted,) = served.generate(PROMPT, params)
    kept = [each.tolist() for each in wanted.mask]
    call = sampling(PROMPT, sampling_seed=1, max_new_tokens=5, top_p=0.9)
    meta = http.ok("/generate", **call, return_sampling_mask=True)["meta_info"]
    assert meta["output_token_sampling_mask"] == kept
    assert meta["output_token_sampling_logprobs"] == wanted.logprobs

    call["sampling_params"]["custom_params"] = {"return_top_p_token_ids": True}
    reply = http.ok("/generate", **call)
    ids, offsets = (
        np.frombuffer(base64.b64decode(reply["meta_info"][f"top_p_token_{name}"]), "<i4")
        for name in ("ids", "offsets")
    )
    assert [ids[start:end].tolist() for start, end in pairwise(offsets)] == kept
    assert [traced(reply)] == trace([wanted])


def test_a_flag_leaves_the_temperature_out_of_input_logprobs(served):
    call = sampling(PROMPT, temperature=0.5, max_new_tokens=2, sampling_seed=0)
    with serving(served, raw_input_logprobs=True) as http:
        reply = http.ok("/generate", **call, logprob_start_len=0)
    (score,) = served.logprob([PROMPT[:1]], [PROMPT[1:]])
    assert reply["meta_info"]["input_token_logprobs"][1:] == entries(score.logprobs, PROMPT[1:])
    params = SamplingParams(temperature=0.5, max_tokens=2, seed=0)
    assert [traced(reply)] == trace(served.generate(PROMPT, params))


def test_loads_count_the_unfinished_samples(http, served, background):
    def load():
        (own,) = http.get("/v1/loads?include=core").json()["loads"]
        return own["num_running_reqs"], own["num_waiting_reqs"]

    served.pause()
    waiting = background(http.ok, "/generate", **sampling(PROMPT, n=3))
    until(lambda: load() == (0, 3))
    advance(served, 1)
    assert load() == (3, 0)
    http.ok("/abort_request", abort_all=True)
    served.resume()
    assert (len(waiting.result()), load()) == (3, (0, 0))


def test_the_server_describes_itself(http):
    info, model = http.get("/server_info").json(), http.get("/model_info").json()
    assert (info["dtype"], info["context_length"]) == ("float32", 2048)
    assert (model["model_path"], model["is_generation"]) == ("tiny", True)


def test_tokenize_and_detokenize(http, served):
    encode, chat = served.tokenizer.encode, [{"role": "user", "content": "Hi"}]
    assert http.ok("/tokenize", prompt="Hi") == {
        "tokens": encode("Hi"),
        "count": 3,
        "max_model_len": 2048,
    }
    plain = http.ok("/tokenize", prompt=["Hi", ""], add_special_tokens=False)
    assert (plain["tokens"], plain["count"]) == ([encode("Hi")[1:], []], [2, 0])
    (rollout,) = served.generate(chat, SamplingParams(max_tokens=1))
    assert http.ok("/tokenize", messages=chat)["tokens"] == rollout.prompt_ids
    assert http.ok("/detokenize", tokens=encode("Hi")) == {"text": "Hi", "prompt": "<s>Hi"}
    batch = http.ok("/detokenize", tokens=[encode("Hi"), []], skip_special_tokens=False)
    assert batch["text"] == ["<s>Hi", ""]


def test_a_version_may_be_any_label(w0, w1, tmp_path):
    def versions():
        meta = http.ok("/generate", **sampling(PROMPT, max_new_tokens=1))["meta_info"]
        assert http.get("/get_weight_version").json()["weight_version"] == meta["weight_version"]
        return meta["weight_version"], *meta["output_token_versions"]

    w1.save_pretrained(tmp_path)
    update = {"model_path": str(tmp_path)}
    with open_engine(w0) as engine, serving(engine) as http:
        http.ok("/update_weights_from_disk", **update, weight_version="step-9")
        assert versions() == ("step-9", 1)
        http.refused(400, "/update_weights_from_disk", model_path="/", weight_version=1)
        assert versions() == ("step-9", 1)
        http.ok("/update_weight_version", new_version="best")
        assert versions() == ("best", 2)
        http.ok("/update_weight_version", new_version="2")
        assert versions() == ("2", 2)
        http.ok("/update_weights_from_disk", **update, weight_version="1")
        assert versions() == ("1", 1)


def test_the_weights_checker_as_slime_uses_it(w0, w1, tmp_path):
    with open_engine(w0) as engine, serving(engine) as http:
        (rank,) = http.ok("/weights_checker")["ranks"]
        assert rank["checksums"] == checksums(w0, torch.float32)
        http.ok("/weights_checker", action="snapshot")
        http.ok("/weights_checker", action="reset_tensors")
        assert "incomplete" in http.refused(503, "/weights_checker", action="compare")
        for name, model in (("w1", w1), ("w0", w0)):
            model.save_pretrained(tmp_path / name)
        http.ok("/update_weights_from_disk", model_path=str(tmp_path / "w1"))
        assert "differ from the snapshot" in http.refused(400, "/weights_checker", action="compare")
        http.ok("/update_weights_from_disk", model_path=str(tmp_path / "w0"))
        http.ok("/weights_checker", action="compare")
        assert http.get("/health_generate").status_code == 200
