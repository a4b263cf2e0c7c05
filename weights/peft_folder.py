"""Loads a folder that holds an adapter into a PEFT model, which then merges as any other does."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rollout.errors import WeightError
from rollout.weights import files
from rollout.weights.checkpoint import stored_entries
from rollout.weights.entry import name_list
from rollout.weights.names import is_used, plain_name
from rollout.weights.peft_settings import check_settings


def load_peft_model(folder: Path, base: Path) -> nn.Module:
    """On the host. `base` is the folder of the model that the adapter goes on."""
    settings = files.read_json(folder / files.ADAPTER_CONFIG)
    check_settings(settings, "merged from a folder")
    if not find_spec("peft"):
        raise WeightError(f"{folder} holds an adapter, and applying it needs: pip install peft")
    import peft

    stored = stored_entries(files.adapter_tensors_file(folder))
    is_multimodal = any("language_model." in name for name in stored)
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):  # PEFT draws first values.
            config = peft.LoraConfig.from_peft_type(**settings)
            model = peft.PeftModel(_base_model(base, is_multimodal), config)
            outcome: Any = peft.set_peft_model_state_dict(
                model, {name: entry.load() for name, entry in stored.items()}
            )
    except Exception as error:
        raise WeightError(f"the adapter in {folder} could not be put on {base}: {error}") from error
    missing = [name for name in outcome.missing_keys if "lora_" in name]
    if odd := [*missing, *outcome.unexpected_keys]:
        raise WeightError(f"in {folder} these tensors are missing or unknown: {name_list(odd)}")
    return model


def _base_model(folder: Path, is_multimodal: bool) -> nn.Module:
    """Given the folder itself, transformers would put the adapter on in its own, lossy, way."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    config = files.read_config(folder)
    tensors = {
        name: entry.load()
        for path in files.weight_files(folder)
        for name, entry in stored_entries(path).items()
    }
    classes = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not is_multimodal:  # The adapter may still be for the text model of such a checkpoint.
        classes, config = MODEL_FOR_CAUSAL_LM_MAPPING, config.get_text_config()
    model: nn.Module
    model, report = classes[type(config)].from_pretrained(
        None, config=config, state_dict=tensors, dtype="auto", output_loading_info=True
    )
    names = *report["missing_keys"], *report["unexpected_keys"]
    if odd := [name for name in names if is_used(plain_name(name))]:
        raise WeightError(f"these tensors are missing or unknown: {name_list(odd)}")
    return model
