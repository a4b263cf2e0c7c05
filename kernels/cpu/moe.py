"""The MoE layer: top_k routing, and a GEMM for each expert that has tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollout.kernels.backend import Backend
from rollout.kernels.cpu.activation import gated, sigmoid, squared_relu
from rollout.kernels.fp8 import Matrix
from rollout.kernels.layout import (
    LEAST_SCORE_SUM,
    Activation,
    ClampedWeights,
    Gather,
    SigmoidRouting,
)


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
    activation: Activation = "swiglu",
) -> Tensor:
    grouped = _GroupedGemm(backend, experts)
    inner = grouped(x, lambda expert: (gate_up[expert], None))
    if activation == "relu2":
        inner = squared_relu(inner)
    else:
        gates, ups = inner.chunk(2, 1)
        inner = gated(gates, ups, activation == "geglu").to(x.dtype)
    outputs = grouped(gather(inner) if gather else inner, lambda expert: (down[expert], None))
    return _combined(outputs, routing_weights)


def clamped_moe(
    backend: Backend,
    x: Tensor,
    experts: Tensor,
    routing_weights: Tensor,
    weights: ClampedWeights,
    gather: Gather | None = None,
) -> Tensor:
    gate_up, gate_up_bias, down, down_bias, alpha, limit = weights
    grouped = _GroupedGemm(backend, experts)
    both = grouped(x, lambda nth: (gate_up[nth].T.contiguous(), gate_up_bias[nth])).float()
    gates, ups = both[:, 0::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
    inner = (gates * sigmoid(gates * alpha) * (ups + 1)).to(x.dtype)
    inner = gather(inner) if gather else inner
    outputs = grouped(inner, lambda nth: (down[nth].T.contiguous(), down_bias[nth]))
    return _combined(outputs, routing_weights)


class _GroupedGemm:
    """Gives a row for each assignment, from a row for each token or for each assignment."""

    def __init__(self, backend: Backend, experts: Tensor) -> None:
        chosen = experts.flatten()
        self._linear, self._order = backend.linear, chosen.argsort()
        listed = enumerate(self._order.split(chosen.bincount().tolist()))
        self._used = [(expert, assigned) for expert, assigned in listed if len(assigned)]

    def __call__(
        self, rows: Tensor, weight_and_bias: Callable[[int], tuple[Matrix, Tensor | None]]
    ) -> Tensor:
        repeats = len(self._order) // len(rows)
        outputs = [self._linear(rows[own // repeats], *weight_and_bias(e)) for e, own in self._used]
        return torch.cat(outputs)[self._order.argsort()]


def _combined(outputs: Tensor, routing_weights: Tensor) -> Tensor:
    tokens, top_k = routing_weights.shape
    acc = outputs.new_zeros(tokens, outputs.shape[1], dtype=torch.float32)
    for nth in range(top_k):
        acc += outputs[nth::top_k].float() * routing_weights[:, nth, None]
    return acc.to(outputs.dtype)
