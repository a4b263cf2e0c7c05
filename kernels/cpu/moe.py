"""A mixture of experts: which ones each token goes to, and what they make of it."""

import torch
from torch import Tensor

from rollout.kernels.cpu.activation import gated
from rollout.kernels.cpu.matmul import Matmul
from rollout.kernels.layout import Gather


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
    products: Matmul,
    x: Tensor,
    experts: Tensor,
    shares: Tensor,
    gate_up: Tensor,
    down: Tensor,
    gather: Gather | None = None,
) -> Tensor:
    """Adds up each token's experts by their shares, in float32 and in the order of its slots.

    `gate_up` is [experts, 2 * inner, hidden], the gates above the rest, and `down` is [experts,
    hidden, inner]. Each expert's output is rounded first. With `gather`, each weight has only some
    of an expert's outputs.
    """
    count, chosen = experts.shape[1], experts.flatten()
    listed = enumerate(chosen.argsort().split(chosen.bincount().tolist()))
    used = [(expert, slots) for expert, slots in listed if len(slots)]

    def grouped(rows: Tensor, weight: Tensor) -> Tensor:
        out = x.new_empty(len(chosen), weight.shape[1])
        for expert, slots in used:
            out[slots] = products.linear(rows[slots * len(rows) // len(out)], weight[expert], None)
        return out

    gates, ups = grouped(x, gate_up).chunk(2, 1)
    between = gated(gates, ups).to(x.dtype)
    outputs = grouped(gather(between) if gather else between, down)
    total = torch.zeros(len(x), down.shape[1], dtype=torch.float32, device=x.device)
    for nth in range(count):
        total += outputs[nth::count].float() * shares[:, nth, None]
    return total.to(x.dtype)
