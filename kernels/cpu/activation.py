"""The gated activation: SiLU, or with `gelu` the tanh form of GELU. Both are x * sigmoid(...)."""

import torch
from torch import Tensor

from rollout.kernels.layout import GELU_CUBIC, GELU_LINEAR


def gated(gate: Tensor, up: Tensor, gelu: bool = False) -> Tensor:
    """In float32. `F.silu` and `F.gelu` are avoided: they round differently in a vector's tail."""
    gate = gate.float()
    inner = gate * (gate * gate * GELU_CUBIC + GELU_LINEAR) if gelu else gate
    return gate / (-inner).exp_().add_(1) * up.float()


def gate(both: Tensor, gelu: bool = False) -> Tensor:
    """`gate(linear(...))` has the bits of `gated_linear(...)`. Training needs what lies between."""
    return gated(both[:, 0::2], both[:, 1::2], gelu).to(both.dtype)


def gate_gradient(both: Tensor, gradient: Tensor, gelu: bool = False) -> Tensor:
    gates, ups = both[:, 0::2].float(), both[:, 1::2]
    inner = growth = gates  # The latter is the gate times the former's derivative.
    if gelu:
        cubic = gates * gates * GELU_CUBIC
        inner, growth = gates * (cubic + GELU_LINEAR), gates * (3 * cubic + GELU_LINEAR)
    share = inner.sigmoid()
    scaled = gradient * share
    pairs = (scaled * ups * (1 + growth * (1 - share)), scaled * gates)
    return torch.stack(pairs, 2).flatten(1).to(both.dtype)
