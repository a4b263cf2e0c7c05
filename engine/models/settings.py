"""Reads the config settings that several families share, and refuses unsupported ones by name."""

from typing import Any

from rollout.errors import ModelError


def require_unset(config: Any, *names: str) -> None:
    settings = config.to_dict()
    for name in names:
        if settings.get(name):
            raise ModelError(f"the config sets {name}, which is not supported")


def scalar_head(config: Any) -> str | None:
    """The kind of a reward or value model's head. A language model has none."""
    kinds = "ForSequenceClassification", "ForTokenClassification"
    return next((k for name in config.architectures or () for k in kinds if name.endswith(k)), None)


def is_gelu(config: Any, setting: str) -> bool:
    """The only other activation is SiLU."""
    if (name := getattr(config, setting)) not in ("silu", "swish", "gelu_pytorch_tanh"):
        raise ModelError(f"{setting}={name!r} is not supported")
    return bool(name == "gelu_pytorch_tanh")


def window_by_layer_type(config: Any, index: int) -> int | None:
    windows = {"full_attention": None}
    if config.sliding_window:
        windows["sliding_attention"] = config.sliding_window
    if unknown := set(config.layer_types) - windows.keys():
        raise ModelError(
            f"layer_types {sorted(unknown)} with sliding_window={config.sliding_window} "
            "are not supported"
        )
    return windows[config.layer_types[index]]
