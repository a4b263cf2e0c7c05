"""The gated activation."""

import torch
from torch import Tensor


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) * up in float32. `F.silu` is avoided: it rounds differently in a vector's tail."""
    gate = gate.float()
    return gate / (-gate).exp_().add_(1) * up.float()


def gate(both: Tensor) -> Tensor:
    """`gate(linear(...))` has the bits of `gated_linear(...)`. Training needs what lies between."""
    return swiglu(both[:, 0::2], both[:, 1::2]).to(both.dtype)


def gate_gradient(both: Tensor, gradient: Tensor) -> Tensor:
    gates, ups = both[:, 0::2].float(), both[:, 1::2]
    share = gates.sigmoid()
    scaled = gradient * share
    pairs = (scaled * ups * (1 + gates * (1 - share)), scaled * gates)
    return torch.stack(pairs, 2).flatten(1).to(both.dtype)
