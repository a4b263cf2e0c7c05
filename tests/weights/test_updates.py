"""In-process updates, from each kind of source."""

import copy
import hashlib

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)

import rollout
from rollout import EngineStateError, WeightError
from tests.tiny import (
    exact_logprobs,
    fresh_probe,
    open_engine,
    picked,
    probe,
    random_ids,
    tiny_model,
)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
NORM = "model.norm.weight"


def folder(model, path):
    model.save_pretrained(path, max_shard_size="60KB")
    return path


def checkpointed_and_compiled(model, _):
    model = copy.deepcopy(model)
    apply_activation_checkpointing(
        model, check_fn=lambda each: "DecoderLayer" in type(each).__name__
    )
    model.model.layers[0] = torch.compile(model.model.layers[0])
    return torch.compile(model)


def through_one_buffer(model, _):
    """Reuses its memory for each tensor, as a trainer's gather does."""
    buffer = torch.empty(20_000)
    for name, tensor in model.state_dict().items():
        yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)
        buffer.fill_(torch.nan)


def renamed(model, rename):
    return {rename(name): tensor for name, tensor in model.state_dict().items()}


SOURCES = {
    "module": lambda model, _: model,
    "mapping": lambda model, _: model.state_dict(),
    "list": lambda model, _: list(model.named_parameters())[::-1],
    "iterator": through_one_buffer,
    "folder": folder,
    "folder-name": lambda model, path: str(folder(model, path)),
    "strided-float64": lambda model, _: {
        name: torch.stack((tensor, tensor), -1).double()[..., 1]
        for name, tensor in model.named_parameters()
    },
    "wrapped-module": checkpointed_and_compiled,
    "wrapped-names": lambda model, _: renamed(
        model,
        lambda name: (
            "module._orig_mod.base_model.model._fsdp_wrapped_module."
            + name.replace("mlp.", "_checkpoint_wrapped_module.mlp.").replace(
                "proj.", "proj.base_layer."
            )
        ),
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_w0_w1_w0(engine, w0, w1, expected, source, tmp_path):
    dtype = engine._lifecycle.store.dtype
    assert probe(engine) == expected[0]
    for version, which in ((1, 1), (2, 0)):
        model = (w0, w1)[which]
        assert engine.update_weights(SOURCES[source](model, tmp_path / str(version))) == version
        assert probe(engine) == expected[which]
        assert engine.checksums() == rollout.checksums(model, dtype)


def test_versions(engine, w0):
    assert [engine.version, engine.update_weights(w0, version=7), engine.update_weights(w0)] == [
        0,
        7,
        8,
    ]
    assert engine.logprob([[1]], [[2]])[0].version == engine.version == 8
    for bad in ({"version": -1}, {"version": "9"}, {"in_flight": "keep"}, {"partial": "no"}):
        with pytest.raises(WeightError, match=next(iter(bad))):
            engine.update_weights(w0, **bad)


def test_a_reused_version_number_does_not_revive_old_kv(engine, w1, expected):
    probe(engine)
    engine.update_weights(w1, version=0)
    assert probe(engine) == expected[1]


def test_a_live_model_is_copied(w0, device, expected):
    model = copy.deepcopy(w0).to(device)
    with open_engine(model, device) as engine:
        for parameter in model.parameters():
            parameter.data.zero_()
        assert probe(engine) == expected[0]


def test_an_empty_engine_reads_no_weights(w1, device, expected, tmp_path):
    w1.config.save_pretrained(tmp_path)
    with open_engine(tmp_path, device, load="empty") as engine:
        with pytest.raises(EngineStateError, match="update_weights"):
            probe(engine)
        assert engine.update_weights(w1) == 1
        assert probe(engine) == expected[1]


def test_float32_is_rounded_once(w1, device):
    with open_engine(w1, device, dtype="bfloat16") as engine:
        rounded = w1.lm_head.weight.detach().bfloat16().view(torch.uint8).numpy()
        assert engine.checksums()[HEAD] == hashlib.sha256(rounded.tobytes()).hexdigest()
        assert probe(engine) == fresh_probe(copy.deepcopy(w1).bfloat16(), device, dtype="bfloat16")


def test_refusals_come_before_any_write(engine, w1, expected, tmp_path):
    good = w1.state_dict()
    shard = sorted(folder(w1, tmp_path).glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-1])
    cases = {
        "unknown names: lm_haed.weight.*missing.*lm_head": renamed(
            w1, lambda n: n.replace("head", "haed")
        ),
        "unknown names: policy.lm_head": renamed(w1, lambda name: f"policy.{name}"),
        f"twice: {NORM}": good | {f"module.{NORM}": good[NORM]},
        rf"{NORM} is \[1\], not \[64\]": good | {NORM: torch.ones(1)},
        f"missing.*{HEAD}": {name: good[name] for name in good.keys() - {HEAD}},
        "torch.int8": good | {NORM: torch.ones(64, dtype=torch.int8)},
        "meta": good | {NORM: torch.ones(64, device="meta")},
        "ndarray": good | {NORM: good[NORM].numpy()},
        "named_parameters": w1.parameters(),
        "unknown names: first": iter([("first", good[NORM]), *good.items()]),
        "NoneType": None,
        f"{shard.name} is truncated": tmp_path,
        "not a checkpoint folder": tmp_path / "absent",
    }
    for cause, source in cases.items():
        with pytest.raises(WeightError, match=cause):
            engine.update_weights(source)
    assert (probe(engine), engine.version) == (expected[0], 0)


@pytest.mark.parametrize("count", [5, 99], ids=["half-way", "after-the-last"])
@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_stream_that_fails_never_serves(engine, w1, expected, count, error):
    def failing():
        yield from list(w1.named_parameters())[:count]
        raise error

    with pytest.raises(error):
        engine.update_weights(failing())
    with pytest.raises(EngineStateError, match="incomplete"):
        probe(engine)
    assert engine.update_weights(w1) == 1
    assert probe(engine) == expected[1]


@pytest.mark.parametrize("form", [dict, iter])
def test_a_tied_head(form):
    model = tiny_model(1, tie_word_embeddings=True)
    expected, tensors = fresh_probe(model), model.state_dict()
    body = [(name, tensor) for name, tensor in tensors.items() if name not in (EMBEDDING, HEAD)]
    embedding, head = (EMBEDDING, tensors[EMBEDDING]), (HEAD, tensors[HEAD].clone())
    for ends in ([embedding], [embedding, head], [head, embedding]):
        with open_engine(tiny_model(0, tie_word_embeddings=True)) as engine:
            engine.update_weights(form(ends + body))
            assert probe(engine) == expected

    for ends in ([embedding, (HEAD, head[1] + 1)], [(HEAD, head[1] + 1), embedding]):
        with open_engine(model) as engine:
            with pytest.raises(WeightError, match="tied"):
                engine.update_weights(form(body + ends))
            if form is dict:
                assert probe(engine) == expected
            else:
                assert engine.stats()["missing_weights"]


def with_adapter(model, config):
    adapted = get_peft_model(copy.deepcopy(model), config)
    generator = torch.Generator().manual_seed(0)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return adapted.eval()


def assert_serves(engine, model):
    ids = random_ids(40)
    exact = picked(exact_logprobs(model, ids[:1], ids[1:]), ids[1:])
    assert engine.logprob([ids[:1]], [ids[1:]])[0].logprobs == pytest.approx(
        exact.tolist(), abs=1e-4
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {
            "target_modules": ["q_proj", "embed_tokens"],
            "use_rslora": True,
            "modules_to_save": ["lm_head"],
        },
    ],
    ids=["linear", "embedding-and-saved-head"],
)
def test_lora_is_merged_without_changing_the_trainer(w0, w1, settings):
    model = with_adapter(w1, LoraConfig(r=4, lora_alpha=12, **settings))
    before = copy.deepcopy(model.state_dict())
    with open_engine(w0) as engine:
        engine.update_weights(torch.compile(model))
        assert_serves(engine, model)
        merged = probe(engine)
        assert merged == fresh_probe(model) != fresh_probe(w1)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        with model.disable_adapter():
            engine.update_weights(model)
            assert probe(engine) == fresh_probe(w1)
        model.merge_adapter()
        engine.update_weights(model)
        assert_serves(engine, model)


def test_adapter_tensors_are_never_dropped(w0, w1):
    lora = with_adapter(w1, LoraConfig(target_modules=["q_proj"]))
    dora = with_adapter(w1, LoraConfig(target_modules=["q_proj"], use_dora=True))
    ia3 = with_adapter(w1, IA3Config(target_modules=["k_proj"], feedforward_modules=[]))
    with open_engine(w0) as engine:
        for cause, source in {
            "PEFT model itself": lora.state_dict(),
            "DoRA": dora,
            "IA3": ia3,
        }.items():
            with pytest.raises(WeightError, match=cause):
                engine.update_weights(source, partial=True)
        assert probe(engine) == fresh_probe(w0)
        dora.merge_adapter()
        engine.update_weights(dora)
        assert_serves(engine, dora)


def test_sharded_tied_copies_that_differ_are_refused_before_any_write():
    class Sharded(torch.Tensor):
        def full_tensor(self):
            return self.as_subclass(torch.Tensor)

    tensors = {name: each.as_subclass(Sharded) for name, each in tiny_model(1).state_dict().items()}
    with open_engine(tiny_model(0, tie_word_embeddings=True)) as engine:
        expected = probe(engine)
        with pytest.raises(WeightError, match="tied"):
            engine.update_weights(tensors)
        assert probe(engine) == expected
