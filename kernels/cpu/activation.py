"""Gates: a plain sigmoid, and SwiGLU or with `gelu` GeGLU, which are x * sigmoid(...)."""

import torch
from torch import Tensor

from rollout.kernels.layout import GELU_CUBIC, GELU_LINEAR


def gated(gate: Tensor, up: Tensor, gelu: bool = False) -> Tensor:
    """In float32. `F.silu` and `F.gelu` are avoided: they round differently in a vector's tail."""
    gate = gate.float()
    inner = gate * (gate * gate * GELU_CUBIC + GELU_LINEAR) if gelu else gate
    return gate / (-inner).exp_().add_(1) * up.float()


def sigmoid(x: Tensor) -> Tensor:
    return 1 / (-x.float()).exp_().add_(1)


def squared_relu(x: Tensor) -> Tensor:
    return x.float().relu().square_().to(x.dtype)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    return logits.copy_((sigmoid(logits * (2 / cap)) * 2 - 1) * cap)


def sigmoid_gate(x: Tensor, gates: Tensor, added: Tensor | None = None) -> Tensor:
    product = x.float() * sigmoid(gates)
    return (product if added is None else product + added).to(x.dtype)


def gate(both: Tensor, gelu: bool = False) -> Tensor:
    return gated(both[:, 0::2], both[:, 1::2], gelu).to(both.dtype)


def gate_gradient(both: Tensor, gradient: Tensor, gelu: bool = False) -> Tensor:
    gates, ups = both[:, 0::2].float(), both[:, 1::2]
    inner = growth = gates  # `growth` is the gate times the derivative of `inner`.
    if gelu:
        cubic = gates * gates * GELU_CUBIC
        inner, growth = gates * (cubic + GELU_LINEAR), gates * (3 * cubic + GELU_LINEAR)
    share = inner.sigmoid()
    scaled = gradient * share
    pairs = (scaled * ups * (1 + growth * (1 - share)), scaled * gates)
    return torch.stack(pairs, 2).flatten(1).to(both.dtype)
