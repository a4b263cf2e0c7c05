"""FlashInfer's attention as an option, and as an independent check of ours."""

import numpy as np
import pytest

from rollout import ModelError, SamplingParams
from tests.tiny import open_engine, random_ids, tiny_model


def test_it_is_refused_on_a_cpu(w0):
    with pytest.raises(ModelError, match="needs a GPU"):
        open_engine(w0, attention="flashinfer")
    with pytest.raises(ModelError, match="invariant"):
        open_engine(w0, attention="flash")


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 70])
def test_it_agrees_with_our_attention_and_says_that_the_promise_is_off(window):
    pytest.importorskip("flashinfer")
    model = tiny_model(0, "mistral", head_dim=128, sliding_window=window)
    prompts = [random_ids(length) for length in (1, 63, 64, 65, 700)]
    params = [SamplingParams(n=3, seed=0, max_tokens=20 + 9 * k) for k in range(len(prompts))]
    with pytest.warns(UserWarning, match="depend on the batch"):
        theirs = open_engine(model, "cuda", attention="flashinfer", max_step_tokens=256)
    with theirs, open_engine(model, "cuda") as ours:
        assert "not bit-reproducible" in theirs.fingerprint
        assert "flashinfer" not in ours.fingerprint
        rollouts = theirs.generate(prompts, params)
        theirs.sleep(), theirs.wake()
        rollouts += theirs.generate(prompts, params)
        scores = ours.logprob([r.prompt_ids for r in rollouts], [r.token_ids for r in rollouts])
    sampled, scored = (np.concatenate([r.logprobs for r in each]) for each in (rollouts, scores))
    # bfloat16 moves these logprobs by about 0.02. A wrong key or mask moves them by about 1.
    assert np.abs(sampled - scored).mean() < 0.04
    assert np.abs(sampled - scored).max() < 0.4
