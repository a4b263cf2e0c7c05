"""Each family's trainer with all that wraps it: LoRA, checkpointing, a pool and a scalar head."""

import pytest
import torch
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from rollout import train
from tests.api.test_adapters import adapted
from tests.pool.replicas import open_pool
from tests.tiny import classifier, fresh_probe, open_engine, probe, random_ids, tiny_config
from tests.train.test_bits import PROMPTS, assert_equal_through_training
from tests.variants import VARIANTS, variant_model

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("variant", VARIANTS)]


@pytest.mark.parametrize("has_lora", [False, True])
def test_bits_stay_equal_through_training(variant, has_lora, device):
    model = variant_model(variant)
    refused = ["out_proj"] if model.config.model_type == "nemotron_h" else None  # By PEFT.
    model = (adapted(model, r=4, exclude_modules=refused) if has_lora else model).to(device).train()
    train.align(model, dtype="bfloat16").gradient_checkpointing_enable()
    with open_engine(model, device, dtype="bfloat16") as engine:
        assert_equal_through_training(model, engine, PROMPTS[:4], (1.0, 0.7))
        assert not train.diagnose(model, engine)


@pytest.mark.usefixtures("threads")
def test_a_pool_equals_one_engine(variant):
    with open_pool(model := variant_model(variant), 1) as pool:
        assert probe(pool) == fresh_probe(model)


def test_a_reward_model_matches_transformers(variant):
    family, settings = VARIANTS[variant]
    if type(tiny_config(family, **settings)) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        pytest.skip("transformers has none")
    model, ids = classifier("Sequence", family, **settings), random_ids(90)
    with open_engine(model) as engine:
        (values,) = engine.value([ids[:-1]], [ids[-1:]])
    assert values.reward == pytest.approx(model(torch.tensor([ids])).logits.item(), abs=1e-3)
