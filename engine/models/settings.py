"""Reads the config settings that several families share, and refuses unsupported ones by name."""

from typing import Any

from rollout.errors import ModelError

_BLOCK_FP8 = {
    "weight_block_size": [128, 128],
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "scale_fmt": "float",
    "expert_dtype": "fp8",
}


def require_unset(config: Any, *names: str) -> None:
    settings = config.to_dict()
    for name in names:
        if settings.get(name):
            raise ModelError(f"the config sets {name}, which is not supported")


def require_values(config: Any, **only: object) -> None:
    """A setting that the config lacks counts as having its one supported value."""
    for name, wanted in only.items():
        given = getattr(config, name, wanted)
        if (tuple(given) if isinstance(given, list) else given) != wanted:
            raise ModelError(f"{name}={given!r} is not supported; {wanted!r} is")


def is_block_fp8(config: Any) -> bool:
    """The only other quantised checkpoints are in MXFP4, and are expanded as they are read."""
    given = config.to_dict().get("quantization_config")
    if not given or given.get("quant_method") == "mxfp4":
        return False
    if given.get("quant_method") != "fp8":
        raise ModelError(
            f"the config's quantization_config has quant_method={given.get('quant_method')!r}, "
            "which is not supported; 'fp8' and 'mxfp4' are"
        )
    for name, wanted in _BLOCK_FP8.items():
        found = given.get(name, None if name == "weight_block_size" else wanted)
        if (list(found) if isinstance(found, tuple) else found) != wanted:
            raise ModelError(
                f"the config's quantization_config has {name}={found!r}, which is not supported; "
                f"{wanted!r} is"
            )
    return True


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
