"""The MoE layer in plain torch, for its gradient, and the checks of a routing to replay."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from rollout.engine.models.layers import Decoder
from rollout.errors import RequestError
from rollout.kernels.layout import LEAST_SCORE_SUM, Activation, ClampedWeights, SigmoidRouting


def routing_formula(
    experts: Tensor, normalise: bool, sigmoid: SigmoidRouting | None, logits: Tensor
) -> Tensor:
    """The routing weights of these experts."""
    picked = logits.gather(1, experts.long())
    if sigmoid is None:
        return picked.softmax(1) if normalise else logits.softmax(1).gather(1, experts.long())
    scores = picked.sigmoid()
    return (
        scores / (scores.sum(1, keepdim=True) + LEAST_SCORE_SUM if normalise else 1) * sigmoid.scale
    )


def activated(x: Tensor, activation: Activation) -> Tensor:
    if activation == "relu2":
        return x.relu().square()
    gates, ups = x.chunk(2, 1)
    return (F.gelu(gates, approximate="tanh") if activation == "geglu" else F.silu(gates)) * ups


def moe_formula(
    experts: Tensor,
    activation: Activation,
    x: Tensor,
    routing_weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
) -> Tensor:
    order, ends, rows = _by_expert(experts, len(down), x)
    inner = activated(F.grouped_mm(rows, gate_up.to(x.dtype).mT, offs=ends), activation)
    outputs = F.grouped_mm(inner, down.to(x.dtype).mT, offs=ends)
    return _combined(outputs, order, routing_weights)


def clamped_moe_formula(
    experts: Tensor, x: Tensor, routing_weights: Tensor, weights: ClampedWeights
) -> Tensor:
    gate_up, gate_up_bias, down, down_bias, alpha, limit = weights
    order, ends, rows = _by_expert(experts, len(down), x)
    owners = F.one_hot(experts.long().flatten()[order], len(down)).to(x.dtype)
    both = F.grouped_mm(rows, gate_up, offs=ends) + owners @ gate_up_bias
    gates, ups = both[:, 0::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
    inner = gates * (gates * alpha).sigmoid() * (ups + 1)
    outputs = F.grouped_mm(inner, down, offs=ends) + owners @ down_bias
    return _combined(outputs, order, routing_weights)


def _by_expert(experts: Tensor, count: int, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The assignments in order of expert, where each expert's end, and their rows of `x`."""
    owners, order = experts.long().flatten().sort()
    every = torch.arange(count, device=x.device)
    ends = torch.searchsorted(owners, every, right=True, out_int32=True)
    return order, ends, x.index_select(0, order // experts.shape[1])


def _combined(outputs: Tensor, order: Tensor, routing_weights: Tensor) -> Tensor:
    by_token = outputs.index_select(0, order.argsort()).view(*routing_weights.shape, -1)
    return (by_token * routing_weights[..., None].to(outputs.dtype)).sum(1)


def checked_experts(
    given: Iterable[Any], lengths: list[int], model: Decoder
) -> list[NDArray[np.int32]]:
    """[tokens, MoE layers * top_k] for each of the sequences of these lengths."""
    if not (moe_layers := model.moe_layers):
        raise RequestError("experts were given, but the model has no mixture of experts")
    if not isinstance(given, Iterable) or len(given := list(given)) != len(lengths):
        raise RequestError(
            f"experts must be a list, with an array for each of {len(lengths)} completions"
        )
    arrays = [np.asarray(each.cpu() if isinstance(each, Tensor) else each) for each in given]
    num_experts = moe_layers[0].num_experts
    for index, (array, length) in enumerate(zip(arrays, lengths, strict=True)):
        shape = [length, len(moe_layers), moe_layers[0].top_k]
        if list(array.shape) != shape or array.dtype.kind not in "iu":
            raise RequestError(
                f"experts {index} must be integers of shape {shape}, for every token but the "
                f"completion's last, not {array.dtype} of shape {list(array.shape)}"
            )
        if array.min() < 0 or array.max() >= num_experts:
            raise RequestError(f"experts {index} names an expert outside 0 to {num_experts - 1}")
    return [each.reshape(len(each), -1).astype(np.int32) for each in arrays]
