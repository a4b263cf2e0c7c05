"""FP8 KV changes the numbers a little, and keeps the whole promise."""

import pytest
import torch

from rollout import ModelError, SamplingParams, train
from tests.drafters import Oracle, open_speculating
from tests.tiny import ids_of, open_engine, random_ids, slow, tiny_model, trace
from tests.train.test_gradients import ours, theirs, worst_error

PROMPTS = [random_ids(600)[:length] for length in (1, 63, 70, 510, 600)]
PARAMS = SamplingParams(n=6, seed=0, max_tokens=9)


@pytest.mark.parametrize(
    "dtype", [slow("float32"), pytest.param("bfloat16", marks=pytest.mark.gate)]
)
@pytest.mark.parametrize("settings", [{}, {"family": "mistral", "sliding_window": 100}], ids=str)
def test_batching_scoring_speculation_and_the_trainer_agree(device, dtype, settings):
    model, fp8 = tiny_model(head_dim=64, **settings).to(device), {"dtype": dtype, "kv_dtype": "fp8"}
    with open_engine(model, device, max_running=1, cuda_graphs=False, **fp8) as engine:
        alone = engine.generate(PROMPTS, PARAMS)
        assert engine.fingerprint.endswith("; fp8 KV")
    logprobs = [each.logprobs for each in alone]
    with open_speculating(model, device, Oracle(alone, 0.2), max_step_tokens=99, **fp8) as engine:
        assert trace(engine.generate(PROMPTS, PARAMS)) == trace(alone)
        engine.sleep()
        engine.wake()
        assert [each.logprobs for each in engine.logprob(*ids_of(alone))] == logprobs
    some = ids_of(alone[::6])
    assert [each.tolist() for each in train.logprob(train.align(model, **fp8), *some)] == logprobs[
        ::6
    ]
    unrounded = torch.cat(train.logprob(train.align(model, dtype=dtype), *some)).cpu()
    assert 1e-3 < (unrounded - torch.tensor(logprobs[::6]).flatten()).abs().mean() < 0.15


def test_the_gradient_passes_straight_through_the_rounding(device):
    model = tiny_model().to(device)
    exact = theirs(model)
    assert (
        1e-3 < worst_error(ours(train.align(model, dtype="float32", kv_dtype="fp8")), exact) < 0.3
    )


def test_another_kv_dtype_is_refused(w0):
    for call in (open_engine, train.align):
        with pytest.raises(ModelError, match="kv_dtype"):
            call(w0, kv_dtype="int8")


@pytest.mark.gpu
def test_the_same_memory_holds_nearly_twice_the_tokens():
    model, pools = tiny_model(head_dim=128, num_hidden_layers=8, max_position_embeddings=32768), []
    for kv_dtype in ("auto", "fp8"):
        options = {"memory": 2 << 30, "kv_tokens": None, "kv_dtype": kv_dtype, "cuda_graphs": False}
        with open_engine(model, "cuda", **options) as engine:
            pools.append(engine.stats()["kv_tokens"])
    assert pools[1] > 1.9 * pools[0]
