"""Reads a drafter: a smaller model, the policy's own MTP layer, or a draft head."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rollout.engine.execution.stored import StoredModel
from rollout.engine.models.heads import MTP, Eagle3Head, Head, build_head, is_head
from rollout.engine.models.registry import build_model
from rollout.engine.models.settings import scalar_head
from rollout.errors import ModelError, RolloutError, WeightError
from rollout.loading import FoundModel, find_model
from rollout.weights import files, hub
from rollout.weights.checkpoint import checkpoint_entries
from rollout.weights.entry import Entry, tensor_entry
from rollout.weights.modules import module_entries
from rollout.weights.sources import Source, read_source


def load_draft(
    speculation: object, policy: FoundModel, dtype: torch.dtype, *, is_random: bool
) -> StoredModel | None:
    if isinstance(speculation, StoredModel):  # A pool has read it for its replicas.
        return speculation
    if speculation in (None, "suffix"):
        return None
    try:
        _require_language_model(policy.config)
        if head := find_head(speculation, policy.config, needs_weights=not is_random):
            settings, entries = head
            return _stored(build_head(settings, policy.config, dtype), entries)
        found = find_model(speculation, None, needs_weights=not is_random)
        _require_language_model(found.config)
        if found.tokenizer and policy.tokenizer:
            _check_same_tokens(found.tokenizer, policy.tokenizer)
        if (model := build_model(found.config, dtype)).recurrent_layers:
            raise ModelError("a draft model cannot have recurrent layers")
        return StoredModel.load(model, None if is_random else read_source(found.weights))
    except RolloutError as error:
        raise ModelError(
            f'speculation must be "suffix", "mtp", a draft head or a draft model: {error}'
        ) from error


def reload_draft(draft: StoredModel, source: Source) -> StoredModel:
    if isinstance(draft.model, Head):
        return _stored(draft.model, head_entries(source))
    return StoredModel.load(draft.model, read_source(source))


def find_head(
    name: object, policy: Any, *, needs_weights: bool = True
) -> tuple[dict[str, Any], list[Entry] | None] | None:
    """Its settings and its weights, or None if this is no head. `policy` is a config."""
    source: Any = name
    settings: dict[str, Any]
    if name == MTP:
        settings = {"model_type": MTP}
        source = _mtp_folder(policy) if needs_weights else None
    elif isinstance(name, nn.Module):
        settings = dict(getattr(_unwrapped(name), "head_settings", {}))
    elif isinstance(name, str | os.PathLike):
        source = hub.find_folder(name)
        settings = {} if files.has_adapter(source) else files.read_json(source / files.CONFIG)
        if is_head(settings) and needs_weights:
            hub.fetch_weights(name, source)
    else:
        return None
    if not is_head(settings):
        return None
    entries = head_entries(source) if needs_weights else None
    settings["has_embedding"] = any(each.name == "embed_tokens.weight" for each in entries or ())
    return settings, entries


def head_entries(source: Source) -> list[Entry]:
    """Under the head's own names. Of a whole checkpoint it takes the MTP layer."""
    if hasattr(inner := _unwrapped(source), "head_settings"):  # A `train.DraftHead`.
        source = inner.checkpoint()
    if isinstance(source, nn.Module):
        entries = module_entries(source)
    elif isinstance(source, str | os.PathLike):
        entries = checkpoint_entries(Path(source).expanduser())
    else:
        try:
            pairs = dict(source.items() if isinstance(source, Mapping) else source)
        except (TypeError, ValueError) as error:
            raise WeightError(
                "a draft head's weights come from a module, a mapping, (name, tensor) pairs or a "
                f"checkpoint folder: {error}"
            ) from error
        entries = [tensor_entry(*pair) for pair in pairs.items()]
    of_mtp = [each for each in entries if re.match(r"(model\.)?mtp\.", each.name)]
    return [
        replace(each, name=name.replace("midlayer.", "layers.0."))
        for each in of_mtp or entries
        if (name := re.sub(r"^(model\.)?(mtp\.)?", "", each.name)) != "t2d"
        and "inv_freq" not in name
    ]


def _require_language_model(config: Any) -> None:
    if scalar_head(config):
        raise ModelError("a reward or value model neither drafts nor takes drafts")


def _unwrapped(source: object) -> Any:
    return source.module if isinstance(source, DistributedDataParallel) else source


def _mtp_folder(policy: Any) -> Path:
    """transformers drops the layer from a live model, so it is read from where that came from."""
    if not (name := policy.name_or_path):
        raise ModelError("the model came from no checkpoint, and a live one has no MTP layer")
    hub.fetch_weights(name, folder := hub.find_folder(name))
    if not any(re.match(r"(model\.)?mtp\.", each.name) for each in checkpoint_entries(folder)):
        raise ModelError(
            f"{name} has no mtp.* tensors, which save_pretrained() drops; pass "
            'train.DraftHead(original_model, "mtp") instead'
        )
    return folder


def _stored(head: Head, entries: list[Entry] | None) -> StoredModel:
    if isinstance(head, Eagle3Head) and head.output and entries is not None:
        offsets = torch.zeros(head.output.shape[0], dtype=torch.int64, device="cpu")
        given = next((each.load().cpu() for each in entries if each.name == "d2t"), offsets)
        ids = given.flatten() + torch.arange(given.numel(), device="cpu")
        if not 0 <= ids.min() <= ids.max() < head.policy_vocab:
            raise WeightError(f"its vocabulary has ids outside the policy's {head.policy_vocab}")
        entries = [*(each for each in entries if each.name != "d2t"), tensor_entry("d2t", given)]
    return StoredModel.load(head, entries)


def _check_same_tokens(draft: Any, policy: Any) -> None:
    """They may differ in their added tokens, as a base model and its chat model do."""
    ours = policy.get_vocab()
    added = draft.get_added_vocab() if hasattr(draft, "get_added_vocab") else {}
    for token, index in draft.get_vocab().items():
        if token not in added and ours.get(token, index) != index:
            raise ModelError(
                f"its tokenizer has {token!r} at id {index}, and the policy's does not"
            )
