"""The MoE layer: top_k routing, and a GEMM for each expert that has tokens."""

import torch
from torch import Tensor

from rollout.kernels.backend import Backend
from rollout.kernels.cpu.activation import gated
from rollout.kernels.fp8 import Matrix
from rollout.kernels.layout import Gather


def route(
    logits: Tensor, top_k: int, normalise: bool, given: Tensor | None
) -> tuple[Tensor, Tensor]:
    if given is None:
        given = (logits + 0.0).sort(descending=True, stable=True).indices[:, :top_k].int()
    picked = logits.gather(1, given.long())
    over = picked if normalise else logits
    row_max = over.amax(1, keepdim=True)
    return given, (picked - row_max).exp_() / (over - row_max).exp_().cumsum(1)[:, -1:]


def moe(
    backend: Backend,
    x: Tensor,
    experts: Tensor,
    routing_weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    gather: Gather | None = None,
) -> Tensor:
    top_k, chosen = experts.shape[1], experts.flatten()
    listed = enumerate(chosen.argsort().split(chosen.bincount().tolist()))
    used = [(expert, assigned) for expert, assigned in listed if len(assigned)]

    def grouped(rows: Tensor, weight: Matrix) -> Tensor:
        out = x.new_empty(len(chosen), weight.shape[1])
        for expert, assigned in used:
            out[assigned] = backend.linear(
                rows[assigned * len(rows) // len(out)], weight[expert], None
            )
        return out

    gates, ups = grouped(x, gate_up).chunk(2, 1)
    inner = gated(gates, ups).to(x.dtype)
    outputs = grouped(gather(inner) if gather else inner, down)
    acc = torch.zeros(len(x), down.shape[1], dtype=torch.float32, device=x.device)
    for nth in range(top_k):
        acc += outputs[nth::top_k].float() * routing_weights[:, nth, None]
    return acc.to(x.dtype)
