"""Names everything outside a request that the bits of its result may depend on."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from rollout.engine.options import Options
from rollout.errors import ModelError
from rollout.version import __version__

TRAINER_SETTINGS = ("dtype", "weight_dtype", "kv_dtype", "vocab_limit")
"""The options of an engine that decide the bits, and that `train.align` has too."""

_PARTS = re.compile(
    r"rollout-engine (?P<version>[^;]+); (?P<device>[^;]+); (?P<dtype>\w+); "
    r"(?P<libraries>[^;]+; [^;]+)(?:; (?P<weight_dtype>fp8) weights)?"
    r"(?:; (?P<kv_dtype>fp8) KV)?(?:; vocab_limit (?P<vocab_limit>\d+))?"
    r"(?:; (?P<attention>flashinfer) .*)?"
)


class Numerics(NamedTuple):
    """The options that decide the bits, as a trainer has them."""

    device: torch.device
    dtype: torch.dtype
    fp8_weights: bool
    fp8_kv: bool
    vocab_limit: int | None
    attention: str = "invariant"


def fingerprint(options: Options | Numerics) -> str:
    if options.device.type == "cuda":
        hardware, library = torch.cuda.get_device_name(options.device), "triton"
    else:
        hardware, library = f"{_processor()} {torch.backends.cpu.get_cpu_capability()}", "numpy"
    dtype = str(options.dtype).removeprefix("torch.")
    named = (
        f"rollout-engine {__version__}; {options.device.type} {hardware}; {dtype}; "
        f"torch {torch.__version__}; {library} {version(library)}"
    )
    if options.fp8_weights:
        named += "; fp8 weights"
    if options.fp8_kv:
        named += "; fp8 KV"
    if options.vocab_limit is not None:
        named += f"; vocab_limit {options.vocab_limit}"
    if options.attention == "flashinfer":
        return f"{named}; flashinfer {version('flashinfer-python')}; not bit-reproducible"
    return named


def settings_in(named: str) -> dict[str, Any]:
    """The arguments of `train.align` that a fingerprint names."""
    parts = _parts(named)
    return {name: parts[name] for name in TRAINER_SETTINGS}


def differences(trainers: str, engines: str) -> list[str]:
    ours, theirs = _parts(trainers), _parts(engines)
    return [
        f"the model has {name}={ours[name]!r}, and the engine {theirs[name]!r}"
        for name in ours
        if ours[name] != theirs[name]
    ]


def _parts(named: str) -> dict[str, Any]:
    if not (match := _PARTS.fullmatch(named)):
        raise ModelError(f"{named[:200]!r} is not an engine's fingerprint")
    return match.groupdict() | {
        "weight_dtype": match["weight_dtype"] or "auto",
        "kv_dtype": match["kv_dtype"] or "auto",
        "vocab_limit": match["vocab_limit"] and int(match["vocab_limit"]),
        "attention": match["attention"] or "invariant",
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
