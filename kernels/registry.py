"""The back end for each type of device."""

import torch

from rollout.kernels.backend import Backend


def backend_for(device: torch.device, *, fp8_weights: bool = False) -> Backend:
    """Triton is imported only here, so that a CPU machine does not need it.

    Any back end takes FP8 weights. With `fp8_weights` it is faster for them, with the same bits.
    """
    if device.type == "cuda":
        from rollout.kernels import triton

        return triton.backend(fp8_weights=fp8_weights)
    from rollout.kernels import cpu

    return cpu.CpuBackend()
