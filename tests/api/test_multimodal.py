"""The text model of a multimodal checkpoint or live model."""

import itertools

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from rollout import ModelError, RequestError, SamplingParams, train
from rollout.engine.models.registry import build_model
from rollout.weights.names import plain_name
from tests.api.test_adapters import adapted
from tests.engine.test_models import edit_config, error_against
from tests.tiny import (
    fresh_probe,
    ids_of,
    open_engine,
    probe,
    random_ids,
    randomised,
    tiny_config,
    tiny_tokenizer,
)
from tests.variants import VARIANTS

TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
}
KINDS = {
    "gemma3": ("gemma3", TOWER),
    "gemma4": ("gemma4-moe", TOWER | {"num_key_value_heads": 2, "head_dim": 8}),
    "gemma4_unified": ("gemma4", {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 8}),
    "llava": ("llama-biases", TOWER | {"model_type": "clip_vision_model"}),
    "mistral3": ("mistral", TOWER | {"model_type": "pixtral"}),
    "qwen3_5": ("qwen3.5", QWEN),
    "qwen3_5_moe": ("qwen3.5-moe", QWEN),
}


def multimodal(kind, seed=0):
    variant, tower = KINDS[kind]
    text = tiny_config(VARIANTS[variant][0], **VARIANTS[variant][1], eos_token_id=9)
    config = AutoConfig.for_model(
        kind, text_config=text.to_dict(), vision_config=dict(tower),
        tie_word_embeddings=text.tie_word_embeddings,
    )  # fmt: skip
    with torch.random.fork_rng(devices=[]):
        return randomised(AutoModelForImageTextToText.from_config(config), seed)


@pytest.mark.parametrize("kind", KINDS)
def test_live_stored_updated_and_aligned(kind, tmp_path):
    model, newer = multimodal(kind), multimodal(kind, seed=1)
    newer.save_pretrained(tmp_path)
    with open_engine(model) as engine:
        scalars = (each for each in newer.named_buffers() if each[0].endswith("layer_scalar"))
        stream = itertools.chain(newer.named_parameters(), scalars)
        for source in (newer, newer.state_dict(), stream, tmp_path):
            engine.update_weights(model)
            engine.update_weights(source)
            assert probe(engine) == fresh_probe(tmp_path)
        assert error_against(newer, engine, 100) < 1e-3
        rollouts = engine.generate([random_ids(70)], SamplingParams(n=2, max_tokens=9))
        (ended,) = engine.generate([[1]], SamplingParams(logit_bias={9: 100.0}))
    assert ended.token_ids == [9]
    ids = torch.tensor([random_ids(30)])
    loss = newer(input_ids=ids, labels=ids).loss.item()
    trained = train.logprob(train.align(newer), *ids_of(rollouts))
    assert [each.tolist() for each in trained] == [each.logprobs for each in rollouts]
    assert newer(input_ids=ids, labels=ids).loss.item() == pytest.approx(loss, abs=1e-4)
    with pytest.raises(RequestError, match="pixel_values"):
        newer(input_ids=ids, pixel_values=torch.zeros(1, 3, 8, 8))
    assert train.unalign(newer)(input_ids=ids, labels=ids).loss.item() == loss


@pytest.mark.parametrize("fused", [False, True])
def test_a_qwen3_5_checkpoint_as_it_is_published(tmp_path, fused):
    """It has MTP tensors, and some tensors in float32 among the bfloat16 ones."""
    model = multimodal("qwen3_5_moe").bfloat16()
    model.save_pretrained(tmp_path, save_original_format=not fused)
    tensors = load_file(tmp_path / "model.safetensors")
    assert ("model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors) == fused
    tensors |= {
        n: t.float() for n, t in tensors.items() if n.endswith(("A_log", "attn.norm.weight"))
    }
    tensors |= {"mtp.fc.weight": torch.ones(64, 128), "mtp.norm.weight": torch.ones(64)}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    text = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert fresh_probe(tmp_path) == fresh_probe(model) == fresh_probe(text)


def test_names_and_shapes_are_those_in_the_headers_of_qwen3_8_27b():
    """Qwen/Qwen3.8-27B at revision 1d4bf0f, in which every tensor is bfloat16."""
    every_layer = {
        "input_layernorm.weight": (5120,), "post_attention_layernorm.weight": (5120,),
        "mlp.gate_proj.weight": (17408, 5120), "mlp.up_proj.weight": (17408, 5120),
        "mlp.down_proj.weight": (5120, 17408),
    }  # fmt: skip
    linear = {
        "A_log": (48,), "dt_bias": (48,), "conv1d.weight": (10240, 1, 4), "norm.weight": (128,),
        "in_proj_a.weight": (48, 5120), "in_proj_b.weight": (48, 5120),
        "in_proj_qkv.weight": (10240, 5120), "in_proj_z.weight": (6144, 5120),
        "out_proj.weight": (5120, 6144),
    }  # fmt: skip
    full = {
        "q_proj.weight": (12288, 5120), "k_proj.weight": (1024, 5120), "q_norm.weight": (256,),
        "v_proj.weight": (1024, 5120), "o_proj.weight": (5120, 6144), "k_norm.weight": (256,),
    }  # fmt: skip
    text = {"embed_tokens.weight": (248320, 5120), "norm.weight": (5120,)}
    for layer in range(64):
        module, own = ("self_attn", full) if layer % 4 == 3 else ("linear_attn", linear)
        text |= {f"layers.{layer}.{name}": shape for name, shape in every_layer.items()}
        text |= {f"layers.{layer}.{module}.{name}": shape for name, shape in own.items()}
    published = {plain_name(f"model.language_model.{name}"): text[name] for name in text}
    sizes = {
        "vocab_size": 248320, "hidden_size": 5120, "intermediate_size": 17408, "head_dim": 256,
        "num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4,
        "linear_num_key_heads": 16, "linear_num_value_heads": 48,
    }  # fmt: skip
    specs = build_model(AutoConfig.for_model("qwen3_5", text_config=sizes), torch.bfloat16).specs
    ours = {name: part.shape for spec in specs for name, part in spec.parts.items()}
    assert ours == published | {"lm_head.weight": (248320, 5120)}
    assert {spec.dtype for spec in specs} == {torch.bfloat16}


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_an_adapter_that_is_on_the_tower_too(kind, tmp_path):
    base = multimodal(kind)
    base.save_pretrained(tmp_path / "base")
    base.name_or_path = str(tmp_path / "base")
    scales = {"alpha_pattern": {"language_model.layers.1.self_attn.q_proj": 1}}
    model = adapted(base, r=4, target_modules=["q_proj", "qkv", "down_proj"], **scales)
    assert any("lora" in name and ".vis" in name for name, _ in model.named_parameters())
    model.save_pretrained(tmp_path / "adapter")
    assert fresh_probe(tmp_path / "adapter") == fresh_probe(model)
    with open_engine(base, max_adapters=2) as engine:
        engine.load_adapter("live", model)
        engine.load_adapter("stored", tmp_path / "adapter")
        live, stored = (engine.logprob([[1]], [[2, 3]], adapter=n)[0] for n in ("live", "stored"))
    theirs = model(input_ids=torch.tensor([[1, 2]])).logits[0].log_softmax(1)[[0, 1], [2, 3]]
    assert live.logprobs == stored.logprobs == pytest.approx(theirs.tolist(), abs=1e-4)


def test_an_image_is_refused_by_name():
    message = {"role": "user", "content": [{"type": "image", "url": "cat.png"}]}
    with open_engine(multimodal("qwen3_5"), tokenizer=tiny_tokenizer()) as engine:
        with pytest.raises(RequestError, match="image"):
            engine.generate([[message]])
        with pytest.raises(RequestError, match="pixel_values"):
            engine.generate({"input_ids": [[1, 2]], "pixel_values": torch.zeros(1)})


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"text_config": {"model_type": "gpt2"}}, "gpt2"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"architectures": ["Mistral3Model"]}, "Mistral3Model"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, changes, named):
    multimodal("mistral3").config.save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ModelError, match=named):
        open_engine(tmp_path, load="random")
