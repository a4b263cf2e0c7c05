"""Which files of a model's folder transformers reads, and what its JSON files hold."""

import json
import os
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from rollout.errors import WeightError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
ADAPTER_TENSORS = ("adapter_model.safetensors", "adapter_model.bin")
_INDEX = ".index.json"
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise WeightError(f"{path.parent} has no readable {path.name}: {error}") from error
    if not isinstance(content, dict):
        raise WeightError(f"{path} holds a {type(content).__name__}, not a JSON object")
    return content


def read_config(folder: Path) -> Any:
    """transformers refuses a byte order mark, so it is given the settings in a file of ours."""
    from transformers import AutoConfig

    with TemporaryDirectory(prefix="rollout-") as plain:
        Path(plain, CONFIG).write_text(json.dumps(read_json(folder / CONFIG)))
        config = AutoConfig.from_pretrained(plain, trust_remote_code=False)
    config.name_or_path = str(folder)
    return config


def has_adapter(folder: Path) -> bool:
    return os.path.exists(folder / ADAPTER_CONFIG)


def adapter_tensors_file(folder: Path) -> Path:
    return _first_present(folder, ADAPTER_TENSORS)


def weight_file_names(folder: Path) -> tuple[str, ...]:
    """Weights are read from the first of these that exists: a whole checkpoint, or an index."""
    named = (folder / CONFIG).exists() and read_json(folder / CONFIG).get("transformers_weights")
    return (str(named),) if named else _WEIGHTS


def weight_files(folder: Path) -> list[Path]:
    """Those of the model itself, without any adapter's."""
    if not os.path.isdir(folder):
        raise WeightError(f"{folder} is not a checkpoint folder")
    path = _first_present(folder, weight_file_names(folder))
    if not path.name.endswith(_INDEX):
        index = folder / (path.name + _INDEX)
        if index.exists() and any(folder.glob(f"{path.stem}-*-of-*{path.suffix}")):
            warnings.warn(
                f"{path} is read, as transformers reads it, and not the shards beside it; "
                "delete it if those are newer",
                stacklevel=2,
            )
        return [path]
    try:
        return sorted({folder / name for name in read_json(path)["weight_map"].values()})
    except (LookupError, TypeError, AttributeError) as error:
        raise WeightError(f"{path} is not a readable shard index: {error!r}") from error


def _first_present(folder: Path, names: tuple[str, ...]) -> Path:
    for name in names:
        if os.path.exists(folder / name):
            return folder / name
    raise WeightError(f"{folder} has no {' or '.join(names)}; save with save_pretrained()")
