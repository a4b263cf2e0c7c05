"""All that `train.forward` reports has the engine's bits, and transformers' gradients."""

import numpy as np
import pytest
import torch

from rollout import RequestError, train
from tests.tiny import VOCAB, open_engine, random_ids, tiny_model
from tests.train.test_gradients import gradients, worst_error
from tests.variants import variant_model

PROMPTS = [random_ids(70)] * 3 + [[5]]
COMPLETIONS = [random_ids(300), [], random_ids(300)[:9], [3]]
# With repeats in a row, and of another width for each completion.
BY_POSITION = [
    np.random.default_rng(width).integers(20, size=(len(each), width))
    for each, width in zip(COMPLETIONS, (6, 2, 3, 1), strict=True)
]


@pytest.mark.gate
@pytest.mark.parametrize("chosen", [[9, 4, 9], BY_POSITION], ids=["everywhere", "by position"])
def test_every_report_has_the_engines_bits(chosen, w0, device):
    options = {"temperature": 0.7, "entropy": True, "top_logprobs": 5, "logprob_token_ids": chosen}
    with open_engine(w0, device, max_step_tokens=100) as engine:
        scores = engine.logprob(PROMPTS, COMPLETIONS, **options)
        (whole,) = engine.logprob(
            PROMPTS[0], COMPLETIONS[0], temperature=0.7, logprob_token_ids=range(20)
        )
    ids = np.broadcast_to(chosen, (300, 3)) if chosen[0] is not BY_POSITION[0] else chosen[0]
    assert np.array_equal(
        scores[0].chosen_logprobs, np.take_along_axis(whole.chosen_logprobs, ids, 1)
    )
    outputs = train.forward(train.align(tiny_model().to(device)), PROMPTS, COMPLETIONS, **options)
    for name in ("logprobs", "entropy", "top_ids", "top_logprobs", "chosen_logprobs"):
        for ours, score in zip(getattr(outputs, name), scores, strict=True):
            assert np.array_equal(ours.detach().cpu(), getattr(score, name)), name
    assert outputs.hidden_states is None


def test_gradients_of_every_report_match_those_of_transformers(device):
    model = variant_model("granitemoe").to(device)  # It scales its logits, but not its states.

    def loss_of(*reports):
        return sum(
            (x * torch.arange(x.numel(), device=device).view_as(x).cos()).sum() for x in reports
        )

    loss = 0
    for prompt, completion, ids in zip(PROMPTS, COMPLETIONS, BY_POSITION, strict=True):
        result = model(
            torch.tensor([prompt + completion], device=device), output_hidden_states=True
        )
        own = 0, slice(len(prompt) - 1, -1)
        logprobs = (result.logits[own] / 0.8).log_softmax(1)
        chosen = logprobs.gather(1, torch.as_tensor(ids, device=device))
        loss += loss_of(logprobs.topk(3).values, chosen, result.hidden_states[-1][own])
    exact = gradients(model, loss)
    outputs = train.forward(
        train.align(model, dtype="float32"), PROMPTS, COMPLETIONS, temperature=0.8, top_logprobs=3,
        logprob_token_ids=[torch.as_tensor(each, device=device) for each in BY_POSITION],
        hidden_states=True,
    )  # fmt: skip
    ours = loss_of(*outputs.top_logprobs, *outputs.chosen_logprobs, *outputs.hidden_states)
    assert ours.item() == pytest.approx(loss.item(), rel=1e-4)
    assert worst_error(gradients(model, ours), exact) < 1e-3


def test_an_id_that_a_mask_leaves_out_has_no_probability_and_no_gradient():
    model = train.align(tiny_model())
    outputs = train.forward(model, [[1]], [[2]], masks=[[[2, 3]]], logprob_token_ids=[2, 3, 4])
    (chosen,) = outputs.chosen_logprobs[0]
    assert chosen.exp().tolist() == pytest.approx(
        [1 - chosen[1].exp().item(), chosen[1].exp().item(), 0]
    )
    assert not any(each.any() for each in gradients(model, chosen[2]).values())


def test_an_empty_batch():
    outputs = train.forward(train.align(tiny_model()), [], [], top_logprobs=2, hidden_states=True)
    assert outputs.logprobs == outputs.top_ids == outputs.hidden_states == []


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"logprob_token_ids": [[[1], [2]]]}, "2 completions but 1 arrays"),
        (
            {"logprob_token_ids": [[1, 2], [3]]},
            r"logprob_token_ids 0 must have the shape \[2, ids\]",
        ),
        ({"logprob_token_ids": [[[1], [2]], [[1], [2]]]}, r"ids 1 must have the shape \[1, ids\]"),
        ({"logprob_token_ids": [[[], []], [[1]]]}, r"not \[2, 0\]"),
        ({"logprob_token_ids": [[[1], [2, 3]], [[1]]]}, "equally many ids at each position"),
        ({"logprob_token_ids": [[[1], [2]], [[VOCAB]]]}, "outside the vocabulary"),
        ({"logprob_token_ids": [[[1], [2]], [[0.5]]]}, "integer token ids"),
        ({"logprob_token_ids": [VOCAB]}, "outside the vocabulary"),
        ({"top_logprobs": VOCAB + 1}, "exceeds the vocabulary"),
    ],
)
def test_bad_ids_are_refused_by_name(options, named, w0):
    pair = [[1], [2]], [[3, 4], [5]]
    with pytest.raises(RequestError, match=named):
        train.forward(train.align(tiny_model()), *pair, **options)
    with open_engine(w0) as engine, pytest.raises(RequestError, match=named):
        engine.logprob(*pair, **options)
