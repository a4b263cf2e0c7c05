"""Calls through sglang-router, which parses each body and writes it again with its defaults."""

import base64
import socket
import subprocess
import sys

import httpx
import numpy as np
import openai
import pytest

from rollout import SamplingParams
from tests.server.serving import Client, sampling, traced, until
from tests.tiny import random_ids, trace

PROMPT = random_ids(9)
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def router(masking_url):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        port, metrics_port = a.getsockname()[1], b.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --log-level warn --disable-retries"
    flags += f" --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}"
    command = [sys.executable, "-m", "sglang_router.launch_router", *flags.split()]

    def answers(path, is_wanted):
        assert process.poll() is None
        try:
            return is_wanted(http.get(path).json())
        except httpx.TransportError:
            return False

    with (
        subprocess.Popen(command) as process,
        Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as http,
    ):
        try:
            until(lambda: answers("/workers", lambda _: True))
            http.post("/workers", json={"url": masking_url}).raise_for_status()
            until(lambda: answers("/readiness", lambda body: body["status"] == "ready"))
            yield http
        finally:
            process.kill()


@pytest.fixture(scope="module")
def client(router):
    with openai.OpenAI(base_url=f"{router.base_url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_the_router_learns_the_models_name_and_load(router):
    assert [each["load"] for each in router.get("/get_loads").json()["workers"]] == [0]
    assert router.get("/get_model_info").json()["model_path"] == "tiny"
    assert [each["model_id"] for each in router.get("/workers").json()["workers"]] == ["tiny"]


def test_generate_whole_streamed_and_in_a_batch(router, served):
    settings = {"temperature": 0.7}
    wanted = trace(served.generate([PROMPT, [1]], SamplingParams(**settings, seed=5, max_tokens=8)))
    call = sampling(PROMPT, **settings, sampling_seed=5, max_new_tokens=8)
    assert traced(router.ok("/generate", **call)) == wanted[0]
    assert traced(router.events("/generate", **call)[-1]) == wanted[0]
    assert (
        list(map(traced, router.ok("/generate", **call | {"input_ids": [PROMPT, [1]]}))) == wanted
    )


def test_a_top_p_mask(router, served):
    """This router drops `custom_params`, so it is the server's flag that brings the mask."""
    asked = {"custom_params": {"return_top_p_token_ids": True}}
    reply = router.ok(
        "/generate", **sampling(PROMPT, top_p=0.9, sampling_seed=1, max_new_tokens=4, **asked)
    )
    params = SamplingParams(
        top_p=0.9, seed=1, max_tokens=4, logprob_mode="filtered", return_mask=True
    )
    (wanted,) = served.generate(PROMPT, params)
    assert [traced(reply)] == trace([wanted])
    ids = np.frombuffer(base64.b64decode(reply["meta_info"]["top_p_token_ids"]), "<i4")
    assert np.array_equal(ids, np.concatenate(list(wanted.mask)))


def test_completions_and_chat(client, served):
    call, params = (
        {"model": "tiny", "seed": 2, "max_tokens": 6},
        SamplingParams(seed=2, max_tokens=6),
    )
    plain, chat = served.generate(["Hi", CHAT], params)
    (choice,) = client.completions.create(**call, prompt="Hi", logprobs=0).choices
    assert (choice.text, choice.logprobs.token_logprobs) == (plain.text, plain.logprobs)
    (choice,) = client.chat.completions.create(**call, messages=CHAT, logprobs=True).choices
    assert [each.logprob for each in choice.logprobs.content] == chat.logprobs
    chunks = client.chat.completions.create(**call, messages=CHAT, stream=True)
    assert "".join(each.choices[0].delta.content for each in chunks) == chat.text
