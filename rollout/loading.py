"""Finds a model's config, tokenizer, end ids and weights, wherever the caller keeps them."""

import copy
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from rollout.engine.execution.stored import StoredModel
from rollout.engine.models.registry import check_model_type
from rollout.errors import ModelError, RolloutError
from rollout.sampling.stop import end_ids
from rollout.weights.sources import read_source

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_WEIGHT_FILES = ["model*.safetensors"]


@dataclass(frozen=True)
class FoundModel:
    config: Any
    tokenizer: Any  # None if there is none.
    end_ids: tuple[int, ...]
    weights: nn.Module | Path


def find_model(model: object, tokenizer: object, *, needs_weights: bool) -> FoundModel:
    weights: nn.Module | Path
    if isinstance(model, nn.Module):
        inner = next((each for each in model.modules() if _is_transformers_model(each)), None)
        if inner is None:
            raise ModelError(f"a {type(model).__name__} is not a transformers model")
        config, generation = copy.deepcopy(inner.config), getattr(inner, "generation_config", None)
        weights = model
    elif isinstance(model, str | os.PathLike):
        weights, config, generation = _checkpoint(model, needs_weights=needs_weights)
        if tokenizer is None and any((weights / name).exists() for name in _TOKENIZER_FILES):
            tokenizer = weights
    else:
        raise ModelError(
            f"model must be a hub id, a folder or a transformers model, not {type(model).__name__}"
        )
    tokenizer = _own_tokenizer(tokenizer)
    return FoundModel(config, tokenizer, end_ids(config, generation, tokenizer), weights)


def checkpoint_folder(name: str | os.PathLike[str]) -> Path:
    return _checkpoint(name, needs_weights=True)[0]


def load_draft(
    model: object, policy: FoundModel, dtype: torch.dtype, *, is_random: bool
) -> StoredModel:
    try:
        found = find_model(model, None, needs_weights=not is_random)
        if found.tokenizer and policy.tokenizer:
            _check_same_tokens(found.tokenizer, policy.tokenizer)
        entries = None if is_random else read_source(found.weights)
        return StoredModel.load(found.config, entries, dtype)
    except RolloutError as error:
        raise ModelError(f'speculation must be "suffix" or a draft model: {error}') from error


def _checkpoint(name: str | os.PathLike[str], *, needs_weights: bool) -> tuple[Path, Any, Any]:
    """Its folder, its config and its generation config."""
    folder = _folder(name, _SMALL_FILES)
    config, generation = _read_configs(folder)
    if needs_weights:  # Only now, so that an unsupported model is refused before its download.
        folder = _folder(name, _SMALL_FILES + _WEIGHT_FILES)
    return folder, config, generation


def _check_same_tokens(draft: Any, policy: Any) -> None:
    """They may differ in their added tokens, as a base model and its chat model do."""
    ours, added = policy.get_vocab(), draft.get_added_vocab()
    for token, index in draft.get_vocab().items():
        if token not in added and ours.get(token, index) != index:
            raise ModelError(
                f"its tokenizer has {token!r} at id {index}, and the policy's does not"
            )


def _is_transformers_model(module: nn.Module) -> bool:
    """A wrapper around one may have a `config` of its own."""
    return hasattr(getattr(module, "config", None), "model_type")


def _folder(name: str | os.PathLike[str], patterns: list[str]) -> Path:
    if (path := Path(name).expanduser()).is_dir():
        return path
    if path.exists() or path.is_absolute() or not isinstance(name, str) or name.startswith("."):
        raise ModelError(f"{path} is not a folder")
    from huggingface_hub import snapshot_download

    with _explained(f"{name!r} is not a folder, and could not be fetched from the hub"):
        return Path(snapshot_download(name, allow_patterns=patterns))


def _read_configs(folder: Path) -> tuple[Any, Any]:
    from transformers import AutoConfig

    with _explained(f"{folder / 'config.json'} could not be read"):
        check_model_type(json.loads((folder / "config.json").read_bytes()).get("model_type"))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if not (path := folder / "generation_config.json").exists():
        return config, None
    with _explained(f"{path} could not be read"):
        return config, SimpleNamespace(**json.loads(path.read_bytes()))


def _own_tokenizer(tokenizer: object) -> Any:
    """A fast tokenizer fails when two threads use it with different settings, so it is copied."""
    if isinstance(tokenizer, str | os.PathLike):
        from transformers import AutoTokenizer

        folder = _folder(tokenizer, _SMALL_FILES)
        with _explained(f"the tokenizer in {folder} could not be read"):
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
        raise ModelError(
            "tokenizer must be a transformers tokenizer, a hub id or a folder, "
            f"not {type(tokenizer).__name__}"
        )
    return copy.deepcopy(tokenizer)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except RolloutError:
        raise
    except Exception as error:
        raise ModelError(f"{what}: {error}") from error
