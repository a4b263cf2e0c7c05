"""Sampling, scoring and control in SGLang's dialect, beside the same calls in process."""

import asyncio
import base64
import json
import resource

import numpy as np
import pytest

from rollout import SamplingParams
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
