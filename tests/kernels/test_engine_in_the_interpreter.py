"""The whole engine on the Triton back end, as far as that can be had without a GPU."""

from functools import partial

import pytest
import torch

from rollout import SamplingParams
from rollout.engine.execution import runner
from rollout.engine.execution.graphs import Graphs
from tests.kernels.conftest import INTERPRETED, _target
from tests.tiny import exact_logprobs, open_engine, picked, random_ids, tiny_model

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="test_without_a_gpu.py runs this")


class Replay:
    """Like a CUDA graph, repeats the launches that it saw, with the arguments of that time."""

    def __init__(self, forward):
        self._forward, self.hidden = forward, forward()

    def replay(self):
        self.hidden.copy_(self._forward())


def test_generating_and_scoring_match_transformers(monkeypatch):
    def capture(graphs, forward, pool):
        graph = Replay(forward)
        return graph, graph.hidden

    def add_graphs(core):
        for stepper in core.runner._steppers:
            stepper._graphs = Graphs(partial(stepper._stage, stepper._backend), core.runner.limits)

    monkeypatch.setattr(runner, "choose_backend", lambda *_: _target("interpreter-float32").ops)
    monkeypatch.setattr(Graphs, "_capture", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    model = tiny_model(num_hidden_layers=1, attention_bias=True)
    shared = SamplingParams(n=2, seed=0, max_tokens=3, top_k=20, top_logprobs=2)
    params = [shared, SamplingParams(temperature=0, max_tokens=4, min_tokens=2, stop_token_ids=[0])]
    with open_engine(model, max_running=4, max_step_tokens=50, max_model_len=128) as engine:
        engine._loop.call(add_graphs)
        rollouts = engine.generate([random_ids(63), random_ids(3)], params)
        prompts, completions = [r.prompt_ids for r in rollouts], [r.token_ids for r in rollouts]
        scores = engine.logprob(prompts, completions, entropy=True)

    assert [len(each) for each in completions] == [3, 3, 4]
    assert completions[0] != completions[1]
    for each, score in zip(rollouts, scores, strict=True):
        exact = picked(exact_logprobs(model, each.prompt_ids, each.token_ids), each.token_ids)
        assert each.logprobs == pytest.approx(exact.tolist(), abs=1e-4)
        assert score.logprobs == pytest.approx(exact.tolist(), abs=1e-4)
