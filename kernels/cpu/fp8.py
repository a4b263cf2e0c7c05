"""FP8 KV: each head of each token in e4m3, times a power of two that depends on nothing else.

A stored value times its scale is exact in bfloat16. So attention dequantises a tile as it loads it,
and is from there on the same arithmetic as without FP8.
"""

import torch
from torch import Tensor

from rollout.kernels.layout import FP8_HEADROOM, FP8_LEAST_EXPONENT


def through_fp8(heads: Tensor) -> Tensor:
    """Quantises each head to FP8 and back to float32, as the KV pool does. Runs on any device."""
    heads = heads.float()
    exponent = (heads.abs().amax(-1, keepdim=True).view(torch.int32) >> 23) - FP8_HEADROOM
    scale = (exponent.clamp_min(FP8_LEAST_EXPONENT) << 23).view(torch.float32)
    return (heads / scale).to(torch.float8_e4m3fn).float() * scale
