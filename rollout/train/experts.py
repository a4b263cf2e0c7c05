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
from rollout.kernels.layout import LEAST_SCORE_SUM, SigmoidRouting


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


def moe_formula(
    experts: Tensor, x: Tensor, routing_weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    owners, order = experts.long().flatten().sort()
    num_experts = torch.arange(len(down), device=x.device)
    ends = torch.searchsorted(owners, num_experts, right=True, out_int32=True)
    rows = x.index_select(0, order // experts.shape[1])
    gates, ups = F.grouped_mm(rows, gate_up.to(x.dtype).mT, offs=ends).chunk(2, 1)
    outputs = F.grouped_mm(F.silu(gates) * ups, down.to(x.dtype).mT, offs=ends)
    by_token = outputs.index_select(0, order.argsort()).view(*experts.shape, -1)
    return (by_token * routing_weights[..., None].to(x.dtype)).sum(1)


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
