"""Finds the folder that a name stands for: its own, or one commit of a hub repository."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rollout.errors import WeightError
from rollout.weights import files

_SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")


def find_folder(name: str | os.PathLike[str], revision: str | None = None) -> Path:
    """From the hub it fetches configs and tokenizer files, and no weights."""
    if os.path.isdir(path := Path(name).expanduser()):
        if revision is not None:
            raise WeightError(f"revision={revision!r} is for a hub id, but {path} is a folder")
        return path
    is_hub_id = isinstance(name, str) and not name.startswith((".", "/", "~"))
    if not is_hub_id or os.path.exists(path):
        raise WeightError(f"{path} is not a folder")
    return _snapshot(str(name), revision, _SMALL_FILES)


def fetch_weights(name: str | os.PathLike[str], folder: Path) -> None:
    """Adds its weights to what `find_folder(name)` gave, from the same commit."""
    if os.path.isdir(Path(name).expanduser()):
        return
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    repository, commit, has_adapter = str(name), folder.name, files.has_adapter(folder)
    for file in files.ADAPTER_TENSORS if has_adapter else files.weight_file_names(folder):
        try:
            with suppress(EntryNotFoundError):
                hf_hub_download(repository, file, revision=commit)
                break
        except Exception as error:
            raise WeightError(f"{file} of {name!r} could not be fetched: {error}") from error
    else:
        raise WeightError(f"no weights of {name!r} are in the cache, or could be fetched")
    if not has_adapter:
        shards = [str(each.relative_to(folder)) for each in files.weight_files(folder)]
        _snapshot(repository, commit, shards)


def base_name(folder: Path) -> tuple[str | Path, str | None]:
    """The model that a folder's adapter goes on, and its revision.

    As in transformers, that is the model in the same folder, if there is one and the folder is
    local. On the hub such a model usually has the adapter merged in already.
    """
    is_from_hub = folder.parent.name == "snapshots" and folder.parent.parent.name[:8] == "models--"
    if not files.has_adapter(folder) or ((folder / files.CONFIG).exists() and not is_from_hub):
        return folder, None
    settings = files.read_json(folder / files.ADAPTER_CONFIG)
    if not (name := settings.get("base_model_name_or_path")) or not isinstance(name, str):
        raise WeightError(
            f"{folder} holds only an adapter, and its {files.ADAPTER_CONFIG} has no "
            "base_model_name_or_path"
        )
    return name, None if os.path.isdir(name) else settings.get("revision")


def base_folder(folder: Path) -> Path:
    """The folder that `base_name` names, with its weights."""
    name, revision = base_name(folder)
    fetch_weights(name, base := find_folder(name, revision))
    return base


def _snapshot(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

    try:
        try:
            return Path(snapshot_download(name, revision=revision, allow_patterns=[*patterns]))
        except (LocalEntryNotFoundError, OfflineModeIsEnabled) as unreachable:
            # The cache may lack files that match and that nothing needs, so ask it for none.
            with suppress(LocalEntryNotFoundError):
                return Path(
                    snapshot_download(
                        name, revision=revision, allow_patterns=[], local_files_only=True
                    )
                )
            raise unreachable
    except Exception as error:
        raise WeightError(
            f"{name!r} is not a folder, and could not be fetched from the hub: {error}"
        ) from error
