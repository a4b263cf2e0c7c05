"""The gated activation."""

from torch import Tensor


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up in float32. `F.silu` is avoided: it rounds differently in a vector's tail."""
    gate = gate.float()
    return gate / (-gate).exp_().add_(1) * up.float()
