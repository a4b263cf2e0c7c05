"""The MoE layer: top_k routing, and a GEMM for each expert that has tokens."""

import torch
from torch import Tensor

from rollout.kernels.backend import Backend
from rollout.kernels.cpu.activation import gated, sigmoid
from rollout.kernels.fp8 import Matrix
from rollout.kernels.layout import LEAST_SCORE_SUM, Gather, SigmoidRouting


def route(
    logits: Tensor,
    top_k: int,
    normalise: bool,
    given: Tensor | None,
    sigmoid: SigmoidRouting | None = None,
) -> tuple[Tensor, Tensor]:
    if sigmoid is not None:
        return _route_by_sigmoid(logits, top_k, normalise, given, sigmoid)
    if given is None:
        given = _largest(logits, top_k).int()
    picked = logits.gather(1, given.long())
    over = picked if normalise else logits
    row_max = over.amax(1, keepdim=True)
    return given, (picked - row_max).exp_() / (over - row_max).exp_().cumsum(1)[:, -1:]


def _route_by_sigmoid(
    logits: Tensor, top_k: int, normalise: bool, given: Tensor | None, routing: SigmoidRouting
) -> tuple[Tensor, Tensor]:
    scores = sigmoid(logits)
    if given is None:
        by_group = (scores + routing.choice_bias).view(len(logits), routing.groups, -1)
        if routing.top_groups < routing.groups:
            ranked = _largest(by_group.topk(2).values.sum(2), routing.groups)
            by_group[
                torch.arange(len(logits))[:, None], ranked[:, routing.top_groups :]
            ] = -torch.inf
        given = _largest(by_group.flatten(1), top_k).int()
    picked = scores.gather(1, given.long())
    if normalise:
        picked /= picked.cumsum(1)[:, -1:] + LEAST_SCORE_SUM
    return given, picked * routing.scale


def _largest(values: Tensor, count: int) -> Tensor:
    """Their indexes in each row, the lowest first among equals."""
    return (values + 0.0).sort(descending=True, stable=True).indices[:, :count]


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
