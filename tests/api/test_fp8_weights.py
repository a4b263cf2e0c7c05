"""FP8 weights follow their definition, are the same from any source, and keep the promise."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

import rollout
from rollout import EnginePool, ModelError, SamplingParams, WeightError, WeightSender, train
from rollout.engine.models.registry import build_model
from rollout.weights import fp8
from tests.tiny import (
    exact_logprobs,
    fresh_probe,
    ids_of,
    open_engine,
    picked,
    probe,
    random_ids,
    tiny_config,
    tiny_model,
)
from tests.train.test_gradients import ours, theirs, worst_error
from tests.variants import VARIANTS, variant_model

FP8 = {"weight_dtype": "fp8"}
# Every projection has several blocks each way, and a last one that is not whole.
WIDE = {"hidden_size": 144, "intermediate_size": 272, "head_dim": 80}
WIDE_MOE = WIDE | {"moe_intermediate_size": 144, "num_experts": 4}
CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def in_blocks(values, height, dtype=torch.float32):
    """The codes and the scales, as the publishers of checkpoints define them."""
    tiles = [band.split(128, 1) for band in values.float().split(height)]
    scales = torch.tensor(
        [[each.abs().max().to(dtype).item() / 448 for each in band] for band in tiles]
    )
    return (values / spread(scales, values, height)).to(torch.float8_e4m3fn), scales


def spread(scales, like, height):
    wide = scales.repeat_interleave(height, 0).repeat_interleave(128, 1)
    return wide[: len(like), : like.shape[1]]


def rounded(values, height, dtype=torch.float32):
    codes, scales = in_blocks(values, height, dtype)
    return codes.float() * spread(scales, values, height)


def is_projection(name):
    return "_proj" in name and not any(each in name for each in ("bias", "_proj_a", "_proj_b"))


def publish(model, folder):
    model.save_pretrained(folder)
    tensors = load_file(path := folder / "model.safetensors")
    for name in [*filter(is_projection, tensors)]:
        tensors[name], tensors[f"{name}_scale_inv"] = in_blocks(tensors[name], 128)
    save_file(tensors, path, {"format": "pt"})
    set_config(folder, CONFIG)
    return tensors


def set_config(folder, quantisation):
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": quantisation}))


@pytest.fixture(scope="module")
def model():
    return variant_model("qwen3.5-moe", **WIDE_MOE)


@pytest.fixture(scope="module")
def expected(model, device):
    return fresh_probe(model, device, **FP8)


@pytest.mark.parametrize("variant", ["llama-biases", "qwen3.5"])
def test_it_is_transformers_with_rounded_projections_and_inputs(variant):
    model, prompt, completion = (
        variant_model(variant, **WIDE),
        [1],
        random_ids(12),
    )
    with open_engine(model, **FP8) as engine:
        (score,) = engine.logprob([prompt], [completion])

    def errors():
        exact = picked(exact_logprobs(model, prompt, completion), completion)
        return (exact - torch.tensor(score.logprobs)).abs()

    assert errors().mean() > 0.02
    for name, module in model.named_modules():
        if is_projection(name):
            module.weight.data = rounded(module.weight.data, 128, torch.bfloat16)
            module.register_forward_pre_hook(lambda _, x: rounded(x[0][0], 1)[None])
    # A float32 difference may tip one value to its next code, which moves all later tokens.
    assert errors()[:3].max() < 1e-4


@pytest.mark.gate
@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("qwen3", WIDE | {"head_dim": 128}),
        ("gemma3", {}),
        ("phi3", WIDE),
        ("qwen3.5-moe", WIDE_MOE),
        ("qwen3-next", {}),
        ("deepseek-v3", {}),
        ("nemotron3", {}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_sampler_scorer_and_trainer_agree(device, variant, settings):
    model, options = variant_model(variant, **settings).to(device), FP8 | {"dtype": "bfloat16"}
    prompts, params = [random_ids(2), random_ids(140)], SamplingParams(n=2, seed=0, max_tokens=4)
    with open_engine(model, device, max_step_tokens=33, **options) as engine:
        rollouts = engine.generate(prompts, params)
        logprobs = [each.logprobs for each in rollouts]
        assert [each.logprobs for each in engine.logprob(*ids_of(rollouts))] == logprobs
        train.align(model, dtype="bfloat16")
        assert "weight_dtype='auto', and the engine 'fp8'" in train.diagnose(model, engine)[0]
        assert not train.diagnose(train.align(model, like=engine), engine, rollouts[0])
    assert [each.tolist() for each in train.logprob(model, *ids_of(rollouts))] == logprobs


@pytest.mark.parametrize("variant", ["qwen3", "mixtral"])
def test_the_gradient_passes_straight_through_the_rounding(device, variant):
    settings = {"num_local_experts": 2} if variant == "mixtral" else {}  # So no choice can tip.
    model = variant_model(variant, **settings).to(device)
    exact = theirs(model)
    assert 1e-3 < worst_error(ours(train.align(model, dtype="float32", **FP8)), exact) < 0.6


def test_any_source_gives_the_same_bits(device, model, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(fp8, "_QUANTISED_AT_ONCE", 1)
    model.save_pretrained(tmp_path)  # With its experts one by one.
    with open_engine(model, device, load="empty", **FP8) as engine:
        wanted = rollout.checksums(model, engine._lifecycle.store.dtype, **FP8)

        def send():  # Its buckets end within blocks.
            with WeightSender(engine.listen(), transport="gloo", bucket_bytes=50_000) as sender:
                sender.send(model)

        doubled = ((name, each.double()) for name, each in model.named_parameters())
        for update in (
            send,
            lambda: engine.update_weights(tmp_path),
            lambda: engine.update_weights(doubled),
        ):
            engine.sleep(2), engine.wake()
            update()
            assert engine.checksums() == wanted
        engine.sleep(), engine.wake()
        assert probe(engine) == expected


def test_a_pool_has_them_too(threads, model):
    with EnginePool(model, device="cpu", kv_tokens=1024, **FP8) as pool:
        assert probe(pool) == fresh_probe(model, **FP8)
        assert pool.checksums() == pool._lifecycle.executor._weights.checksums()


@pytest.mark.parametrize("variant", [each for each in VARIANTS if each != "gpt-oss"])
def test_checksums_know_which_weights_are_quantised(variant):
    family, settings = VARIANTS[variant]
    sizes = {"moe_intermediate_size": 32} if "moe_intermediate_size" in settings else {}
    specs = build_model(tiny_config(family, **settings | sizes), fp8_weights=True).specs
    for spec in specs:
        tensors = {name: torch.rand(part.shape) for name, part in spec.parts.items()}
        plain, quantised = (rollout.checksums(tensors, torch.float32, **each) for each in ({}, FP8))
        assert {plain[name] != quantised[name] for name in plain} == {spec.fp8}, spec.name
    assert any(spec.fp8 for spec in specs)


def test_real_shapes_take_the_kernels_fast_path():
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "head_dim": 256}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    for variant in ("qwen3", "qwen3.5", "mixtral"):
        family, settings = VARIANTS[variant]
        specs = build_model(tiny_config(family, **settings | sizes), fp8_weights=True).specs
        assert {fp8.band(spec, size) for spec in specs if spec.fp8 for size in (1, 2)} == {128}
    small = build_model(tiny_config(hidden_size=576, head_dim=48), fp8_weights=True).blocks[0]
    assert fp8.band(small.attention.qkv.weight, 1) == 32


def test_a_published_checkpoint_keeps_its_codes(device, model, tmp_path):
    tensors = publish(model, tmp_path)
    with open_engine(tmp_path, device) as engine:
        assert "; fp8 weights" in engine.fingerprint
        store, digests = engine._lifecycle.store, engine.checksums()
        for name in filter(is_projection, store.targets):
            stored = next(each for each in tensors if each.endswith(name.removeprefix("model.")))
            codes, scales = tensors[stored], tensors[f"{stored}_scale_inv"]
            assert torch.equal(store.read_stored(name, False).cpu(), codes.view(torch.uint8))
            assert torch.allclose(store.read_stored(name, True)[::128].cpu(), scales, rtol=2**-7)
        engine.update_weights(iter(reversed(tensors.items())))
        assert engine.checksums() == digests


def test_a_trainer_on_a_published_checkpoint_has_the_engines_bits(device, tmp_path):
    pytest.importorskip("accelerate")
    publish(tiny_model(hidden_size=256, intermediate_size=256, head_dim=64), tmp_path)
    expand = FineGrainedFP8Config(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=expand)
    with open_engine(tmp_path, device) as engine:
        assert not train.diagnose(train.align(model.to(device), like=engine), engine)


def test_what_does_not_fit_is_refused_by_name(w0, tmp_path):
    for call in (open_engine, train.align):
        with pytest.raises(ModelError, match="weight_dtype"):
            call(w0, weight_dtype="int8")
        with pytest.raises(ModelError, match=r"multiples of 16, and \S+down_proj.weight has 88"):
            call(tiny_model(intermediate_size=88), **FP8)
    with pytest.raises(ModelError, match="needs master weights"):
        train.align(copy.deepcopy(w0).to(torch.float8_e4m3fn))

    tensors, name = publish(w0, tmp_path), "model.layers.0.mlp.up_proj.weight"
    with open_engine(tmp_path) as engine:
        before, scales = engine.checksums(), f"{name}_scale_inv"
        for changed, cause in (
            ({key: each for key, each in tensors.items() if key != scales}, f"alone: {name}$"),
            (tensors | {name: tensors[name].float()}, f"alone: {scales}"),
            (tensors | {scales: torch.ones(96, 1)}, r"\[96, 1\], but \S+ needs \[1, 1\]"),
        ):
            with pytest.raises(WeightError, match=cause):
                engine.update_weights(changed)
        assert engine.checksums() == before
    for setting, value in (
        ("quant_method", "compressed-tensors"), ("weight_block_size", None),
        ("activation_scheme", "static"), ("scale_fmt", "ue8m0"),
    ):  # fmt: skip
        set_config(tmp_path, CONFIG | {setting: value})
        with pytest.raises(ModelError, match=f"{setting}={value!r}"):
            open_engine(tmp_path)


def test_a_card_without_fp8_is_refused(w0, monkeypatch):
    from rollout.engine.execution.backends import check_for_gpu

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    with pytest.raises(ModelError, match=r"FP8 weights need an Ada.*A100"):
        check_for_gpu(build_model(w0.config, fp8_weights=True), torch.device("cuda"), fp8_kv=False)
