"""gpt-oss's checkpoints as they are published, with the experts in MXFP4."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from rollout import WeightError, checksums
from tests.engine.test_models import edit_config, error_against
from tests.tiny import open_engine
from tests.variants import variant_model

DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture
def published(tmp_path):
    """The tensors in `tmp_path`, and a model of transformers' expansion of them."""
    model, generator = variant_model("gpt-oss"), torch.Generator().manual_seed(0)
    model.save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    for name in [each for each in tensors if each.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = experts, outputs, inputs // 32
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 125, shape, generator=generator, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(tensors, path)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    return tensors, model


def test_a_folder_a_mapping_and_a_stream_are_expanded(published, tmp_path):
    tensors, model = published
    wanted = checksums(model, torch.float32)
    with open_engine(tmp_path) as engine:
        assert error_against(model, engine, 100) < 1e-3
        for source in (tmp_path, tensors, iter(reversed(tensors.items()))):
            engine.sleep(2), engine.wake()
            engine.update_weights(source)
            assert engine.checksums() == wanted


def test_what_is_not_mxfp4_is_refused_by_name(published):
    tensors, _ = published
    blocks, scales = f"{DOWN}_blocks", f"{DOWN}_scales"
    for source, cause in (
        ({blocks: tensors[blocks]}, f"alone: {blocks}"),
        (tensors | {scales: tensors[scales][..., :1]}, "a scale for each 16 bytes"),
        (tensors | {scales: tensors[scales].float()}, "MXFP4 comes as torch.uint8"),
    ):
        with pytest.raises(WeightError, match=cause):
            checksums(source, torch.float32)
