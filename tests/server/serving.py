"""A server on a thread, and the calls that most tests make of it."""

import json
import threading
import time
from contextlib import contextmanager

import httpx

from rollout.server.app import Server
from rollout.server.settings import Settings
from tests.tiny import EOS

# Makes any model say "abc" and end.
ABC = {"logit_bias": {"64": 400, "65": 300, "66": 200, str(EOS): 100}, "presence_penalty": 1000}


class Client(httpx.Client):
    def ok(self, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def refused(self, status, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == status, response.text
        assert response.json()["success"] is False
        return response.json()["message"]

    def events(self, path, **body):
        with self.stream("POST", path, json=body | {"stream": True}) as response:
            *lines, last = filter(None, response.iter_lines())
        assert last == "data: [DONE]"
        return [json.loads(line.removeprefix("data: ")) for line in lines]


@contextmanager
def serving(engine, **settings):
    settings = Settings(served_model_name="tiny", port=0, **settings)
    server = Server(engine, settings)
    with settings.listen() as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        with Client(base_url=url, timeout=120, trust_env=False) as client:
            try:
                client.get("/health")
                yield client
            finally:
                server.should_exit = True
                thread.join()


def sampling(prompt, **params):
    return {"input_ids": prompt, "sampling_params": params, "return_logprob": True}


def traced(reply):
    """As `tests.tiny.trace` gives a rollout."""
    entries = reply["meta_info"]["output_token_logprobs"]
    assert [entry[1] for entry in entries] == reply["output_ids"]
    return reply["output_ids"], [entry[0] for entry in entries]


def choice_traced(choice):
    """The same for a choice in vLLM's dialect."""
    content = choice["logprobs"]["content"]
    assert [each["token_id"] for each in content] == choice["token_ids"]
    return choice["token_ids"], [each["logprob"] for each in content]


def until(is_so):
    deadline = time.monotonic() + 120
    while not is_so():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.005)
