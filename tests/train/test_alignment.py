"""An aligned model is still an ordinary transformers model."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening

from rollout import ModelError, RequestError, train
from tests.tiny import VOCAB, random_ids, tiny_config, tiny_model

IDS = torch.tensor([random_ids(20)])


def score(model):
    return train.logprob(model, [[1, 2]], IDS)[0]


def test_only_this_instance_changes_and_it_can_be_undone():
    model, other = tiny_model(), tiny_model()
    before, parameters = model(IDS).logits, dict(model.named_parameters())
    assert train.align(train.align(model, dtype="float32"), dtype="bfloat16") is model
    assert not torch.equal(model(IDS).logits, before)
    assert torch.equal(other(IDS).logits, before)
    assert all(each is parameters[name] for name, each in model.named_parameters())
    assert model.state_dict().keys() == other.state_dict().keys()

    assert torch.equal(train.unalign(model)(IDS).logits, before)
    assert [vars(each).keys() for each in model.modules()] == [
        vars(each).keys() for each in other.modules()
    ]
    assert model.generate(IDS, max_new_tokens=2).shape == (1, 22)


def test_it_saves_copies_and_compiles(tmp_path):
    model = train.align(tiny_model(tie_word_embeddings=True))
    expected = score(model)
    model.save_pretrained(tmp_path)
    assert torch.equal(score(train.align(AutoModelForCausalLM.from_pretrained(tmp_path))), expected)
    assert torch.equal(score(torch.compile(model, backend="eager")), expected)
    twin = copy.deepcopy(model)
    model.model.norm.weight.data *= 2
    assert torch.equal(score(twin), expected)
    assert not torch.equal(score(model), expected)


def test_a_model_that_does_not_fit_is_refused_and_left_as_it_was():
    with pytest.raises(ModelError, match="not a transformers causal language model"):
        train.align(torch.nn.Linear(2, 2))
    with pytest.raises(ModelError, match="gelu"):
        train.align(AutoModelForCausalLM.from_config(tiny_config(hidden_act="gelu")))
    model = tiny_model()
    with pytest.raises(ModelError, match="int8"):
        train.align(model, dtype="int8")
    model.model.layers[1].mlp.gain = torch.nn.Parameter(torch.ones(1))
    with pytest.raises(ModelError, match=r"model\.layers\.1\.mlp\.gain"):
        train.align(model)
    with pytest.raises(ModelError, match=r"train\.align"):
        score(model)
    with pytest.warns(UserWarning, match="dropout"):
        train.align(tiny_model(attention_dropout=0.1))


def test_a_change_after_aligning_is_never_ignored():
    model = train.align(tiny_model())
    model.model.layers[0].mlp.down_proj.bias = torch.nn.Parameter(torch.ones(64))
    with pytest.raises(ModelError, match=r"down_proj\.bias"):
        score(model)
    model = train.align(tiny_model())
    model.model.norm.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    with pytest.raises(ModelError, match="bfloat16"):
        score(model)


def test_it_survives_a_library_that_resets_the_forward_of_a_norm_or_replaces_the_head():
    model = train.align(tiny_model())
    expected, norm = score(model), model.model.norm
    norm.forward = type(norm).forward.__get__(norm)
    model.lm_head = copy.deepcopy(tiny_model().lm_head)
    assert torch.equal(score(model), expected)


def test_the_keywords_of_collators_and_losses_are_honoured():
    model, rows = tiny_model(), [{"input_ids": random_ids(length)} for length in (5, 9)]
    batch = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(rows)
    apart = [torch.tensor([row["input_ids"]]) for row in rows]
    exact = sum(model(ids, labels=ids, num_items_in_batch=3).loss for ids in apart)
    unset = {"use_cache": False, "fused_lm_head": False, "pixel_values": None, "is_causal": True}
    loss, _ = train.align(model)(**batch, **unset, num_items_in_batch=3, return_dict=False)
    assert loss.item() == pytest.approx(exact.item(), rel=1e-5)
    assert type(model.model(IDS, return_dict=False)) is tuple


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda model: train.logprob(model, [[1]], [[2], [3]]), "1 prompts but 2 completions"),
        (lambda model: train.logprob(model, [[1], []], [[2], [3]]), "prompt 1 is empty"),
        (lambda model: train.logprob(model, [[1]], [[VOCAB]]), "completion 0 has id"),
        (lambda model: train.logprob(model, ["text"], [[2]]), "token ids"),
        (lambda model: train.logprob(model, [[1]], [[2]], temperature=-1), "temperature"),
        (lambda model: train.logprob(model, [[1] * 2048], [[2, 3]]), "limit of 2048"),
        (lambda model: model(IDS, position_ids=torch.arange(20)[None] + 3), "from 0"),
        (lambda model: model(IDS, torch.ones(1, 1, 20, 20)), "attention_mask"),
        (lambda model: model(IDS, torch.zeros(1, 20)), "no token"),
        (lambda model: model(IDS, output_hidden_states=True), "output_hidden_states"),
        (lambda model: model(IDS, labels=IDS, fused_lm_head=True), "fused_lm_head"),
        (lambda model: model.model(IDS, pixel_values=torch.ones(3)), "pixel_values"),
        (lambda model: model(IDS, cache_position=torch.arange(20) + 3), "cache_position"),
        (lambda model: model(IDS, is_causal=False), "is_causal=False"),
        (lambda model: model(IDS, cu_seq_lens_q=torch.tensor([0, 9, 20])), "cu_seq_lens_q"),
        (lambda model: model(IDS, seq_idx=torch.arange(20)[None] // 9), "seq_idx"),
        (lambda model: model.generate(IDS, max_new_tokens=2), "generate with the Engine"),
    ],
)
def test_bad_input_is_refused_by_name(call, named):
    with pytest.raises(RequestError, match=named):
        call(train.align(tiny_model()))
