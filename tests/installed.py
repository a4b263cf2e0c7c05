"""A user's program, for an environment that has the library and none of its extras.

It runs in a folder that holds the checkpoints `w0` and `w1`, and prints what it saw as JSON.
"""

import importlib
import io
import json
from contextlib import redirect_stderr
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

import rollout
from rollout import Engine, EnginePool, RolloutError, SamplingParams, train
from rollout.cli.main import main

PROMPTS, PARAMS = ["one", "and another"], SamplingParams(n=2, seed=1, max_tokens=6)
OPTIONS = {"device": "cpu", "kv_tokens": 4096}


def cycle(engine, model):
    """The samples before and after an update, and the scores of those after."""
    before = engine.generate(PROMPTS, PARAMS)
    engine.update_weights(model)
    after = engine.generate(PROMPTS, PARAMS)
    ids = [each.prompt_ids for each in after], [each.token_ids for each in after]
    return {
        "before": [[each.token_ids, each.logprobs] for each in before],
        "after": [[each.token_ids, each.logprobs] for each in after],
        "scored": [each.logprobs for each in engine.logprob(*ids)],
        "trained": [each.tolist() for each in train.logprob(model, *ids)],
    }


def refusals(engine):
    """What each extra's absence says."""

    def said(call):
        with redirect_stderr(io.StringIO()) as printed:
            try:
                call()
            except (RolloutError, ImportError) as error:
                return str(error)
        return printed.getvalue()

    def with_flashinfer():
        with patch("rollout.api.resolve_devices", return_value=[torch.device("cuda")]):
            Engine("w0", attention="flashinfer")

    return {
        "data": said(lambda: main(["generate", "w0", "w1"])),
        "flashinfer": said(with_flashinfer),
        "grammar": said(lambda: engine.generate(PROMPTS, SamplingParams(regex="a+"))),
        "ray": said(lambda: EnginePool("w0", **OPTIONS)),
        "server": said(lambda: main(["serve", "w0"])),
        "trl": said(lambda: importlib.import_module("rollout.integrations.trl")),
        "verl": said(lambda: importlib.import_module("rollout.integrations.verl")),
    }


if __name__ == "__main__":
    model = train.align(AutoModelForCausalLM.from_pretrained("w1"))
    with Engine("w0", **OPTIONS) as one, Engine("w0", tensor_parallel=2, **OPTIONS) as two:
        seen = {"one": cycle(one, model), "two": cycle(two, model), "refusals": refusals(one)}
    print(json.dumps(seen | {"file": rollout.__file__}))
