"""Finds a model's config, tokenizer, end ids and weights, wherever the caller keeps them."""

import copy
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import nn

from rollout.engine.models.registry import build_model, check_model_type, live_config, text_config
from rollout.errors import ModelError
from rollout.sampling.stop import end_ids
from rollout.weights import files, hub
from rollout.weights.checkpoint import checkpoint_entries
from rollout.weights.modules import are_tied, headed_model_in
from rollout.weights.names import plain_name
from rollout.weights.peft_folder import load_peft_model
from rollout.weights.update import same_values

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_ENDS = ("model.embed_tokens", "lm_head")


@dataclass(frozen=True)
class FoundModel:
    config: Any
    tokenizer: Any  # None if there is none.
    end_ids: tuple[int, ...]
    weights: nn.Module | Path


def find_model(
    model: object, tokenizer: object, *, needs_weights: bool, revision: str | None = None
) -> FoundModel:
    """`revision` is a branch, tag or commit of a hub id."""
    if isinstance(model, str | os.PathLike):
        with _explained("the model could not be loaded"):
            return _stored_model(model, tokenizer, revision, needs_weights=needs_weights)
    if not isinstance(model, nn.Module):
        raise ModelError(
            f"model must be a hub id, a folder or a transformers model, not {type(model).__name__}"
        )
    if revision is not None:
        raise ModelError(f"revision={revision!r} is for a hub id, not for a live model")
    if (inner := headed_model_in(model)) is None:
        inner = next((each for each in model.modules() if _is_transformers_model(each)), None)
    if inner is None:
        raise ModelError(f"a {type(model).__name__} is not a transformers model")
    build_model(config := live_config(inner))
    config = text_config(config)
    sources = inner.config, config, getattr(inner, "generation_config", None)
    _tie_as_the_weights_are(config, inner)
    tokenizer = _own_tokenizer(tokenizer)
    return FoundModel(config, tokenizer, end_ids(*sources, tokenizer), model)


def checkpoint_folder(name: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A local folder that `Engine` takes in place of this name and revision."""
    with _explained("the model could not be loaded"):
        return _folders(name, revision, needs_weights=True)[0]


def _stored_model(
    name: str | os.PathLike[str], tokenizer: object, revision: str | None, *, needs_weights: bool
) -> FoundModel:
    folder, base, config = _folders(name, revision, needs_weights=needs_weights)
    if tokenizer is None or tokenizer == name:
        found = next(filter(_has_tokenizer, (folder, base)), None if tokenizer is None else folder)
        tokenizer = found and _read_tokenizer(found, config if found == base else None)
    else:
        tokenizer = _own_tokenizer(tokenizer)
    paths = (each / "generation_config.json" for each in (folder, base))
    generation = next((SimpleNamespace(**files.read_json(p)) for p in paths if p.exists()), None)
    ends, config = end_ids(config, text_config(config), generation, tokenizer), text_config(config)
    weights: nn.Module | Path = folder
    if needs_weights:
        weights = load_peft_model(folder, base) if files.has_adapter(folder) else folder
        _tie_as_the_weights_are(config, weights)
    return FoundModel(config, tokenizer, ends, weights)


def _folders(
    name: str | os.PathLike[str], revision: str | None, *, needs_weights: bool
) -> tuple[Path, Path, Any]:
    """Its folder; that of its base model, which differs for an adapter alone; and the config."""
    folder = hub.find_folder(name, revision)
    base_name, base_revision = hub.base_name(folder)
    base = hub.find_folder(base_name, base_revision)
    check_model_type(files.read_json(base / files.CONFIG).get("model_type"))
    with _explained(f"{base / files.CONFIG} could not be read"):
        build_model(config := files.read_config(base))
    if needs_weights:  # Only now, so that an unsupported model is refused before its download.
        hub.fetch_weights(name, folder)
        hub.fetch_weights(base_name, base)
    return folder, base, config


def _tie_as_the_weights_are(config: Any, weights: nn.Module | Path) -> None:
    """A head that was trained apart from the embedding is kept, whatever the config says."""
    if isinstance(weights, nn.Module):
        named = reversed([*weights.named_modules()])
        modules = {plain_name(name): each for name, each in named}
        # Building a model on the meta device loses its ties.
        if modules.keys() >= {*_ENDS} and not any(each.is_meta for each in weights.parameters()):
            config.tie_word_embeddings = are_tied(*(modules[name] for name in _ENDS))
    elif config.tie_word_embeddings:
        names = [f"{name}.weight" for name in _ENDS]
        ends = [each for each in checkpoint_entries(weights) if each.name in names]
        config.tie_word_embeddings = len(ends) != 2 or same_values(ends[0].load(), ends[1].load())


def _is_transformers_model(module: nn.Module) -> bool:
    """A wrapper around one may have a `config` of its own."""
    return hasattr(getattr(module, "config", None), "model_type")


def _has_tokenizer(folder: Path) -> bool:
    if any((folder / name).exists() for name in _TOKENIZER_FILES):
        return True
    if (has_tekken := (folder / "tekken.json").exists()) and not find_spec("mistral_common"):
        warnings.warn(
            f"the engine takes ids only: to read {folder}/tekken.json, pip install mistral-common",
            stacklevel=2,
        )
        return False
    return has_tekken


def _own_tokenizer(tokenizer: object) -> Any:
    """A fast tokenizer fails when two threads use it with different settings, so it is copied."""
    if isinstance(tokenizer, str | os.PathLike):
        with _explained("the tokenizer could not be loaded"):
            return _read_tokenizer(hub.find_folder(tokenizer), None)
    if tokenizer is not None and not hasattr(tokenizer, "apply_chat_template"):
        raise ModelError(
            "tokenizer must be a transformers tokenizer, a hub id or a folder, "
            f"not {type(tokenizer).__name__}"
        )
    return copy.deepcopy(tokenizer)


def _read_tokenizer(folder: Path, config: Any) -> Any:
    from transformers import AutoTokenizer

    with _explained(f"the tokenizer in {folder} could not be read"):
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, Warning):  # A warning is raised if the caller's filters ask for that.
        raise
    except Exception as error:
        raise ModelError(f"{what}: {error}") from error
