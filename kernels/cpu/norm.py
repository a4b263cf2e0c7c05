"""RMSNorm."""

from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """Normalises the last dimension, with a gain of `weight + offset`. The result is float32."""
    x = x.float()
    variance = (x * x).sum(-1, keepdim=True) / x.shape[-1]
    return x / (variance + eps).sqrt() * (weight.float() + offset if offset else weight.float())


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float = 0.0
) -> tuple[Tensor, Tensor]:
    summed = x if residual is None else x + residual
    return rms_norm(summed, weight, eps, offset).to(x.dtype), summed
