"""Tensors that come whole or in parts, under any family's names."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from rollout import WeightError, WeightSender, checksums
from tests.tiny import fresh_probe, open_engine, probe, slow
from tests.variants import variant_model

EXPERTS = "model.layers.0.mlp.experts"


@pytest.mark.parametrize(
    "variant",
    ["qwen3-moe", "mixtral", slow("granitemoe"), "phi3", slow("gemma3"), "gpt-oss", "nemotron3"],
)
def test_every_source_gives_the_same_weights(tmp_path, device, variant):
    old, new = variant_model(variant), variant_model(variant, 1)
    new.save_pretrained(tmp_path)  # Under the names of the family's own checkpoints.
    stored, expected = load_file(tmp_path / "model.safetensors"), fresh_probe(new, device)
    if variant != "granitemoe":  # Its live names differ only in later versions of transformers.
        assert (stored.keys() <= new.state_dict().keys()) == (
            variant in ("phi3", "gemma3", "gpt-oss")
        )
    assert fresh_probe(tmp_path, device) == expected
    with (
        open_engine(old, device) as engine,
        WeightSender(engine.listen(), transport="gloo", bucket_bytes=7000) as sender,
    ):
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        for send in (engine.update_weights, sender.send):
            for source in (new, stored, reversed(stored.items())):
                engine.sleep(level=2)
                engine.wake()
                send(source)
                assert probe(engine) == expected
        assert engine.checksums() == checksums(new, dtype) == checksums(stored, dtype)
    with open_engine(tmp_path, device, load="random", cuda_graphs=False) as engine:
        assert probe(engine) != expected


def test_a_routers_choice_bias_stays_float32_from_any_source(tmp_path, device):
    old, new = variant_model("deepseek-v3"), variant_model("deepseek-v3", 1)
    new.save_pretrained(tmp_path)
    stored = load_file(path := tmp_path / "model.safetensors")
    prediction = (f"model.layers.2.{name}.weight" for name in ("eh_proj", "self_attn.o_proj"))
    save_file(stored | {name: torch.ones(2, 2) for name in prediction}, path)
    wanted, name = checksums(new, torch.bfloat16), "model.layers.1.mlp.gate.e_score_correction_bias"
    assert wanted[name] == checksums(new, torch.float32)[name]
    with (
        open_engine(old, device, dtype="bfloat16", cuda_graphs=False) as engine,
        WeightSender(engine.listen(), transport="gloo", bucket_bytes=7002) as sender,
    ):
        for send in (engine.update_weights, sender.send):
            for source in (new, tmp_path, iter(stored.items())):
                engine.update_weights(old)
                send(source)
                assert engine.checksums() == wanted
        with pytest.raises(WeightError, match=f"missing.*{name}"):
            engine.update_weights(list(new.named_parameters()))


def test_parts_and_wholes_may_mix_but_not_overlap():
    weights, part = variant_model("qwen3-moe", 1).state_dict(), f"{EXPERTS}.3.down_proj.weight"
    down = weights.pop(f"{EXPERTS}.down_proj")
    parts = {f"{EXPERTS}.{nth}.down_proj.weight": each for nth, each in enumerate(down)}
    with open_engine(variant_model("qwen3-moe")) as engine:
        before = probe(engine)
        with pytest.raises(WeightError, match=f"missing.*{part}"):
            engine.update_weights(weights | {k: v for k, v in parts.items() if k != part})
        with pytest.raises(WeightError, match=rf"{EXPERTS}.down_proj is \[7, 40, 64\]"):
            engine.update_weights(weights | {f"{EXPERTS}.down_proj": down.mT})
        both = [(part, down[3]), (f"{EXPERTS}.down_proj", down)]
        with pytest.raises(WeightError, match=f"twice: {part}"):
            engine.update_weights(both, partial=True)
        assert probe(engine) == before
        for stream in (iter(both), reversed(both)):
            with pytest.raises(WeightError, match=f"twice: {part}"):
                engine.update_weights(stream, partial=True)
        engine.update_weights(weights | parts)
        assert probe(engine) == fresh_probe(variant_model("qwen3-moe", 1))
