"""Names everything outside a request that the bits of its result may depend on."""

import platform
from importlib.metadata import version
from pathlib import Path

import torch

from rollout.engine.options import Options
from rollout.version import __version__


def fingerprint(options: Options) -> str:
    if options.device.type == "cuda":
        hardware, library = torch.cuda.get_device_name(options.device), "triton"
    else:
        hardware, library = f"{_processor()} {torch.backends.cpu.get_cpu_capability()}", "numpy"
    dtype = str(options.dtype).removeprefix("torch.")
    named = (
        f"rollout-engine {__version__}; {options.device.type} {hardware}; {dtype}; "
        f"torch {torch.__version__}; {library} {version(library)}"
    )
    if options.fp8:
        named += "; fp8 KV"
    if options.vocab_limit is not None:
        named += f"; vocab_limit {options.vocab_limit}"
    if options.attention == "flashinfer":
        return f"{named}; flashinfer {version('flashinfer-python')}; not bit-reproducible"
    return named


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
