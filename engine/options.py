"""An engine's options, checked and with every "auto" resolved."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from rollout import checks
from rollout.engine.models.settings import is_block_fp8
from rollout.errors import ModelError


@dataclass(frozen=True)
class Options:
    device: torch.device
    dtype: torch.dtype
    memory: float | int
    kv_tokens: int | None
    max_model_len: int | None
    max_running: int
    max_step_tokens: int
    prefix_cache: bool
    cuda_graphs: bool
    attention: str
    kv_dtype: str
    speculates: bool
    max_adapters: int
    max_adapter_rank: int
    vocab_limit: int | None = None
    host_kv: int = 0
    fp8_weights: bool = False

    def __post_init__(self) -> None:
        memory = checks.plain(self.memory)
        is_bytes = isinstance(memory, int) and memory > 1
        is_share = isinstance(memory, float) and 0 < memory <= 1
        if not (is_bytes or is_share):
            raise ModelError(
                f"memory must be a share (a float up to 1.0) or bytes (an int), not {memory!r}"
            )
        checked: dict[str, object] = {"memory": memory}
        for name in ("max_running", "max_step_tokens", "max_adapter_rank"):
            checked[name] = checks.integer(name, getattr(self, name), 1, ModelError)
        checked["max_adapters"] = checks.integer("max_adapters", self.max_adapters, 0, ModelError)
        for name in ("kv_tokens", "max_model_len"):
            if getattr(self, name) is not None:
                checked[name] = checks.integer(name, getattr(self, name), 2, ModelError)
        for name in ("prefix_cache", "cuda_graphs"):
            checked[name] = checks.flag(name, getattr(self, name), ModelError)
        checked["host_kv"] = checks.integer("host_kv", self.host_kv, 0, ModelError)
        self.__dict__.update(checked)
        if self.host_kv and not self.prefix_cache:
            raise ModelError("host_kv extends the prefix cache, so it needs prefix_cache=True")
        if self.host_kv > (total := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            raise ModelError(f"host_kv={self.host_kv} exceeds this machine's {total} bytes")
        if self.fp8_kv and self.attention == "flashinfer":
            raise ModelError('attention="flashinfer" does not take kv_dtype="fp8"')
        checks.choice("attention", self.attention, ("invariant", "flashinfer"), ModelError)
        if self.attention == "flashinfer":
            if self.device.type != "cuda" or self.dtype == torch.float32:
                raise ModelError('attention="flashinfer" needs a GPU, and bfloat16 or float16')
            if not find_spec("flashinfer"):
                raise ModelError(
                    'attention="flashinfer" needs: pip install "rollout-engine[flashinfer]"'
                )

    @property
    def fp8_kv(self) -> bool:
        return has_fp8_kv(self.kv_dtype)


def has_fp8_kv(kv_dtype: object) -> bool:
    return checks.choice("kv_dtype", kv_dtype, ("auto", "fp8"), ModelError) == "fp8"


def has_fp8_weights(weight_dtype: object, config: Any) -> bool:
    is_asked = checks.choice("weight_dtype", weight_dtype, ("auto", "fp8"), ModelError) == "fp8"
    return is_asked or is_block_fp8(config)


def check_vocab_limit(limit: object, vocab_size: int) -> int | None:
    if limit is None:
        return None
    limit = checks.integer("vocab_limit", limit, 1, ModelError)
    if limit > vocab_size:
        raise ModelError(f"vocab_limit={limit} exceeds the model's vocabulary of {vocab_size}")
    return limit


def resolve_devices(device: Any, count: int) -> list[torch.device]:
    """One for each rank: as listed, or from this one on."""
    if not isinstance(device, list | tuple):
        first = resolve_device(device)
        if first.type == "cuda" and first.index + count > torch.cuda.device_count():
            raise ModelError(
                f"tensor_parallel={count} needs {count} GPUs from {first} on, but torch sees "
                f"{torch.cuda.device_count()} in all"
            )
        device = [
            first if first.type == "cpu" else f"cuda:{first.index + nth}" for nth in range(count)
        ]
    devices = list(map(resolve_device, device))
    if len(devices) != count or len({each.type for each in devices}) > 1:
        raise ModelError(f"device={device!r} must list tensor_parallel={count}, all of one kind")
    return devices


def resolve_device(device: Any) -> torch.device:
    if (device := checks.plain(device)) == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ModelError(f"device={device!r} is not a device: {error}") from error
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda" or torch.version.hip:
        raise ModelError(f"device={device!r} is not supported; NVIDIA GPUs and the CPU are")
    if (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise ModelError(f"device={device!r} does not exist: torch sees {count} CUDA devices")
    if torch.cuda.get_device_capability(chosen) < (8, 0):
        raise ModelError(f"{torch.cuda.get_device_name(chosen)} is too old; Ampere or later works")
    if not (find_spec("triton") and find_spec("cuda") and find_spec("cuda.bindings")):
        raise ModelError("a GPU needs two more packages: pip install triton cuda-bindings")
    return torch.device("cuda", torch.cuda.current_device()) if chosen.index is None else chosen


def resolve_dtype(dtype: object, device: torch.device) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    checks.choice("dtype", name, ("auto", "bfloat16", "float16", "float32"), ModelError)
    if name == "auto":
        name = "bfloat16" if device.type == "cuda" else "float32"
    chosen: torch.dtype = getattr(torch, name)
    return chosen
