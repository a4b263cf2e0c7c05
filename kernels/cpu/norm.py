"""RMS normalisation."""

from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises the last dimension. The result is float32 and not yet rounded."""
    x = x.float()
    variance = (x * x).sum(-1, keepdim=True) / x.shape[-1]
    return x / (variance + eps).sqrt() * weight.float()


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x + residual`, and that sum. The sum is rounded before the norm."""
    total = x if residual is None else x + residual
    return rms_norm(total, weight, eps).to(x.dtype), total
