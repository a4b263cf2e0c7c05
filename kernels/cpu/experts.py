"""A mixture of experts: which ones each token goes to, and what they make of it."""

import torch
from torch import Tensor

from rollout.kernels.cpu.activation import gated
from rollout.kernels.cpu.matmul import Matmul


def route(
    logits: Tensor, count: int, normalise: bool, given: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns each token's experts, int32 [tokens, count], and their float32 shares.

    They are those `given`, or else those with the largest logits: from the largest down, and the
    lowest index first among equals. With `normalise` the softmax is over them alone.
    """
    if given is None:
        given = (logits + 0.0).sort(descending=True, stable=True).indices[:, :count].int()
    picked = logits.gather(1, given.long())
    pool = picked if normalise else logits
    top = pool.amax(1, keepdim=True)
    return given, (picked - top).exp_() / (pool - top).exp_().cumsum(1)[:, -1:]


def mix(
    products: Matmul, x: Tensor, experts: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    """Adds up each token's experts by their shares, in float32 and in the order of its slots.

    `gate_up` is [experts, 2 * inner, hidden], the gates above the rest, and `down` is [experts,
    hidden, inner]. Each expert's output is rounded first.
    """
    count, chosen = experts.shape[1], experts.flatten()
    outputs = x.new_empty(len(chosen), x.shape[1])
    for expert, slots in enumerate(chosen.argsort().split(chosen.bincount().tolist())):
        if len(slots):
            both = products.linear(x[slots // count], gate_up[expert], None)
            gates, ups = both.chunk(2, 1)
            outputs[slots] = products.linear(gated(gates, ups).to(x.dtype), down[expert], None)
    total = torch.zeros_like(x, dtype=torch.float32)
    for nth in range(count):
        total += outputs[nth::count].float() * shares[:, nth, None]
    return total.to(x.dtype)
