"""Each family and each form of checkpoint against transformers, in float32."""

import json

import pytest
import torch

from rollout import Engine, ModelError, SamplingParams
from tests.tiny import (
    exact_logprobs,
    fresh_probe,
    open_engine,
    picked,
    random_ids,
    tiny_config,
    tiny_model,
)
from tests.variants import SLIDING, VARIANTS, YARN, variant_model


def error_against(model, engine, prompt_length=1010):
    params = SamplingParams(max_tokens=20, seed=0)
    (rollout,) = engine.generate([random_ids(prompt_length)], params)
    prompt, tokens = rollout.prompt_ids, rollout.token_ids
    (whole,) = engine.logprob([prompt[:1]], [prompt[1:] + tokens])
    assert whole.logprobs[-20:] == rollout.logprobs
    exact = picked(exact_logprobs(model, prompt[:1], prompt[1:] + tokens), prompt[1:] + tokens)
    return (torch.tensor(whole.logprobs) - exact).abs().max()


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - remove}))


@pytest.mark.parametrize("variant", VARIANTS)
def test_logprobs_match_transformers(variant, device, tmp_path):
    model = variant_model(variant)
    model.save_pretrained(tmp_path)  # Under the names of the family's own checkpoints.
    with open_engine(tmp_path, device, dtype="float32", cuda_graphs=False) as engine:
        assert error_against(model, engine) < 1e-3


def assert_as_accurate_as_transformers(model, dtype):
    ids = random_ids(1500)
    for parameter in model.parameters():  # `model.to` would round the rotary frequencies too.
        parameter.data = parameter.data.to(dtype).float()
    exact = picked(exact_logprobs(model, ids[:1], ids[1:]), ids[1:])
    with open_engine(model, "cuda", dtype=dtype, cuda_graphs=False) as engine:
        ours = torch.tensor(engine.logprob([ids[:1]], [ids[1:]])[0].logprobs)
    for parameter in model.cuda().parameters():
        parameter.data = parameter.data.to(dtype)
    theirs = picked(exact_logprobs(model, ids[:1], ids[1:]), ids[1:])
    errors = [float((each - exact).abs().mean()) for each in (ours, theirs)]
    print("mean errors, ours and transformers':", errors)
    assert errors[0] <= 1.5 * errors[1]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "variant",
    [
        "llama",
        "mistral-window",
        "qwen2",
        "qwen3",
        "qwen3-moe",
        "granitemoe",
        "gemma3",
        "qwen3.5",
        "olmo3",
        "glm4",
        "deepseek-v3",
    ],
)
def test_half_precision_is_as_accurate_as_transformers(variant, dtype):
    assert_as_accurate_as_transformers(variant_model(variant), dtype)


@pytest.mark.gpu
def test_bfloat16_at_the_widths_of_qwen3_5_9b():
    widths = {
        "hidden_size": 4096, "intermediate_size": 12288, "head_dim": 256, "num_attention_heads": 16,
        "num_key_value_heads": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "tie_word_embeddings": False,
    }  # fmt: skip
    assert_as_accurate_as_transformers(variant_model("qwen3.5", **widths).cuda(), torch.bfloat16)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("max_shard_size", ["1GB", "60KB"])
def test_a_checkpoint_equals_the_live_model(tmp_path, max_shard_size, tied):
    model = tiny_model(tie_word_embeddings=tied)
    model.save_pretrained(tmp_path, max_shard_size=max_shard_size)
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (max_shard_size == "60KB")
    assert fresh_probe(tmp_path) == fresh_probe(str(tmp_path)) == fresh_probe(model)


@pytest.mark.parametrize("key", ["type", "rope_type"])
def test_a_config_as_transformers_4_wrote_it(tmp_path, key):
    model = tiny_model(0, "qwen2", rope_parameters=dict(YARN), max_window_layers=1, **SLIDING)
    model.save_pretrained(tmp_path)
    scaling = {key: "yarn", "factor": 16.0, "original_max_position_embeddings": 128}
    old = {"rope_theta": 5e4, "rope_scaling": scaling, "torch_dtype": "float32"}
    edit_config(tmp_path, {"rope_parameters", "layer_types", "dtype", "head_dim"}, **old)
    with open_engine(tmp_path) as engine:
        assert error_against(model, engine, 200) < 1e-3


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, 'gpt2.*"Adding a family" in docs/models.md'),
        ({"model_type": "not-a-model"}, "not-a-model"),
        ({"architectures": ["Qwen3ForSequenceClassification"]}, "SequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"model_type": "qwen3_moe", "moe_intermediate_size": 0}, "unusable setting.*experts"),
        ({"model_type": "qwen3_moe", "moe_intermediate_size": -8}, "unusable setting.*experts"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(tmp_path, changes, named):
    tiny_config().save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ModelError, match=named):
        Engine(tmp_path, device="cpu", load="random")


@pytest.mark.parametrize(
    ("variant", "changes", "options", "named"),
    [
        ("moonlight", {"attention_bias": True}, {}, "attention_bias"),
        ("moonlight", {"scoring_func": "softmax"}, {}, "scoring_func='softmax'"),
        ("moonlight", {"moe_layer_freq": 2}, {}, "moe_layer_freq=2"),
        ("moonlight", {}, {"kv_dtype": "fp8"}, "kv_dtype.*MLA"),
        ("gpt-oss", {}, {"weight_dtype": "fp8"}, "weight_dtype.*gpt-oss"),
        ("nemotron-h", {"time_step_limit": [0.1, 9.0]}, {}, "time_step_limit"),
        ("nemotron-h", {"n_groups": 3}, {}, "n_groups=3"),
        ("gemma4-moe", {"hidden_size_per_layer_input": 8}, {}, "hidden_size_per_layer_input"),
        ("gemma4", {"global_head_dim": 24}, {}, "cannot share one KV pool"),
        ("gemma4", {"per_layer_config": {1: {"intermediate_size": 8}}}, {}, "intermediate_size"),
        ("gemma4", {}, {"kv_dtype": "fp8"}, "kv_dtype.*two shapes"),
        ("glm4.5", {"n_group": 5}, {}, "n_group=5"),
        ("glm4.5", {"n_group": 6, "topk_group": 1}, {}, "topk_group=1"),
    ],
)
def test_what_a_family_lacks_is_refused_by_name(tmp_path, variant, changes, options, named):
    family, settings = VARIANTS[variant]
    tiny_config(family, **settings | changes).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=named):
        open_engine(tmp_path, load="random", **options)


@pytest.mark.parametrize("damage", ["missing", "truncated", "empty"])
def test_a_damaged_shard_is_refused_by_name(tmp_path, w0, damage):
    w0.save_pretrained(tmp_path, max_shard_size="60KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[2]
    shard.write_bytes(shard.read_bytes()[: -9 if damage == "truncated" else 0])
    if damage == "missing":
        shard.unlink()
    with pytest.raises(ModelError, match=shard.name):
        open_engine(tmp_path)


def test_random_weights_follow_the_seed(tmp_path, device):
    tiny_config().save_pretrained(tmp_path)
    first, again, other = (fresh_probe(tmp_path, device, load="random", seed=s) for s in (0, 0, 1))
    assert first == again != other
