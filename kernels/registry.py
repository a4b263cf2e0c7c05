"""The back end for each type of device."""

import torch

from rollout.kernels.backend import Backend


def backend_for(device: torch.device) -> Backend:
    """Triton is imported only here, so that a CPU machine does not need it."""
    if device.type == "cuda":
        from rollout.kernels import triton

        return triton.backend()
    from rollout.kernels import cpu

    return cpu.CpuBackend()
