"""The key, the body limit, clients that leave, health, metrics and the command."""

import json
import os
import pickle
import socket
import subprocess
import sys
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rollout import SamplingParams
from rollout.cli.main import main
from tests.server.serving import Client, sampling, serving, traced, until
from tests.tiny import open_engine, tiny_model, trace

KEY = "sixteen-characters"
SHORT = sampling([1], sampling_seed=0, max_new_tokens=2)


def metrics(http):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


@pytest.fixture(scope="module")
def routes(http):
    paths = http.get("/openapi.json").json()["paths"]
    assert {"/generate", "/inference/v1/generate", "/update_weights"} <= paths.keys()
    return [("get", "/openapi.json"), *((verb, path) for path in paths for verb in paths[path])]


def test_the_key_guards_every_route_but_health(served, routes):
    with serving(served, api_key=KEY) as http:
        for path in ("/generate", "/metrics", "/v1/models", "/pause_generation", "/health/x"):
            for given in ("", KEY, f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é".encode()):
                assert http.post(path, headers={"Authorization": given}).status_code == 401
        assert "API key" in http.refused(401, "/generate", **SHORT)
        statuses = {path: http.request(method, path).status_code for method, path in routes}
        assert {path: status for path, status in statuses.items() if status != 401} == {
            "/health": 200,
            "/health_generate": 200,
        }
        http.headers["Authorization"] = f"Bearer {KEY}"
        assert len(http.ok("/generate", **SHORT)["output_ids"]) == 2


def test_without_a_key_web_pages_are_refused(http, served, routes):
    for path in (path for method, path in routes if method == "post"):
        assert http.post(path, headers={"Origin": "null"}).status_code == 403
    assert not served.stats()["paused"]


def test_every_post_has_the_body_limit_and_refuses_a_pickle(served, routes):
    with serving(served, max_body_bytes=1000) as http:
        for path in (path for method, path in routes if method == "post"):
            assert http.post(path, content=iter([b"{}", b" " * 999])).status_code == 413
            response = http.post(path, content=pickle.dumps({}))
            assert (response.status_code, "not JSON" in response.text) == (400, True)


def test_the_body_limit_holds_with_or_without_a_length(served):
    body = json.dumps(SHORT).encode().ljust(1000)
    with serving(served, max_body_bytes=1000) as http:
        for content in (body + b" ", iter([body, b" "])):
            response = http.post("/generate", content=content)
            assert (response.status_code, "1000" in response.text) == (413, True)
        for content in (body, iter([body[:9], body[9:]])):
            assert http.post("/generate", content=content).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "call"),
    [("/generate", SHORT), ("/v1/completions", {"prompt": ["a", "b"], "n": 2})],
)
def test_a_client_that_leaves_has_its_request_aborted(http, served, path, call, stream):
    body = json.dumps(call | {"stream": stream})
    served.pause()  # So nothing but an abort can end it.
    with socket.create_connection((http.base_url.host, http.base_url.port)) as client:
        head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        until(lambda: served.stats()["waiting"])
    until(lambda: served.stats()["waiting"] == 0)
    served.resume()


def test_health_notices_a_stuck_a_failing_and_a_dead_loop(w0, monkeypatch):
    def fail(*_):
        raise RuntimeError("the device fell off")

    with open_engine(w0) as engine, serving(engine, health_timeout=0.2) as http:
        release = threading.Event()
        engine._loop.post(lambda core: release.wait())
        stuck = http.get("/health")
        release.set()
        assert (stuck.status_code, "did not answer" in stuck.text) == (503, True)
        until(lambda: http.get("/health_generate").status_code == 200)

        monkeypatch.setattr("rollout.engine.core.Core._schedule", fail)
        until(lambda: "fell off" in http.get("/health_generate").text)
        assert "fell off" in http.refused(503, "/generate", **SHORT)
        assert "fell off" in http.events("/v1/completions", prompt=[1])[-1]["error"]["message"]
        engine.close()
        assert http.get("/health").status_code == 503


def test_broken_logits_give_an_error_and_no_token():
    model = tiny_model()
    model.lm_head.weight.data[3] = float("nan")
    with open_engine(model) as engine, serving(engine) as http:
        assert "NaN" in http.refused(500, "/generate", **SHORT)
        scored = http.ok("/generate", **sampling([1, 2], max_new_tokens=0), logprob_start_len=0)
        assert scored["meta_info"]["input_token_logprobs"] == [[None, 1, None], [None, 2, None]]


def test_metrics_count_tokens_and_calls(http, served):
    http.ok("/generate", **SHORT)
    before = metrics(http)
    http.ok("/generate", **SHORT)
    assert "from_tensor is not supported" in http.refused(404, "/update_weights_from_tensor")
    after, calls = metrics(http), "rollout_http_request_seconds_count"
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    assert grown["rollout_generated_tokens_total",] == 2
    assert grown[calls, "/generate", "200"] == grown[calls, "other", "404"] == 1
    assert after["rollout_kv_tokens",] == served.stats()["kv_tokens"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--host", "0.0.0.0"], "ROLLOUT_API_KEY"),
        (["--api-key", ""], "16 or more"),
        (["--port", "70000"], "--port"),
        (["--transfer-timeout", "0"], "--transfer-timeout"),
        (["--vllm-version", "new"], "--vllm-version"),
        (["--return-sampling-mask"], "--logprobs-mode processed_logprobs"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_read(flags, named, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    assert main(["serve", "no/model", *flags]) == 2
    assert named in capsys.readouterr().err


def test_only_serve_needs_the_extra(capsys, monkeypatch):
    for name in [
        each for each in sys.modules if each.startswith(("rollout.cli", "rollout.server"))
    ]:
        monkeypatch.delitem(sys.modules, name)
    for name in ("fastapi", "starlette", "uvicorn", "prometheus_client", "pydantic"):
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr("rollout.cli", None), monkeypatch.setattr("rollout.server", None)
    from rollout.cli.main import main

    assert main(["serve", "no/model"]) == 2
    assert 'pip install "rollout-engine[server]"' in capsys.readouterr().err


def test_the_command_serves_and_on_sigterm_answers_who_waits(w0, served, tmp_path, background):
    w0.save_pretrained(tmp_path)
    command = [sys.executable, "-m", "rollout", "serve", tmp_path, "--port", "0", "--device", "cpu"]
    environment = os.environ | {"ROLLOUT_API_KEY": KEY}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if "http://" in line).split()[-1]
            with Client(base_url=url, timeout=120, trust_env=False) as http:
                http.refused(401, "/generate", **SHORT)
                http.headers["Authorization"] = f"Bearer {KEY}"
                wanted = served.generate([1], SamplingParams(seed=0, max_tokens=2))
                assert [traced(http.ok("/generate", **SHORT))] == trace(wanted)
                assert http.get("/server_info").json()["model_path"] == str(tmp_path)
                http.ok("/pause_generation")
                waiting = background(http.ok, "/generate", **SHORT)
                until(lambda: metrics(http)["rollout_waiting",])
                process.terminate()
                assert waiting.result()["meta_info"]["finish_reason"]["type"] == "abort"
            assert process.wait() == 130
        finally:
            process.kill()
