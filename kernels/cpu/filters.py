"""Top-k, top-p and min-p, reduced to one cutoff per row."""

import math

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.layout import UNIT_MASS


def cutoffs(
    logits: Tensor,
    scale: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    log_min_p: Tensor,
    workspace: Tensor | None = None,
) -> Tensor:
    cutoff = logits.amax(-1) + log_min_p / scale
    for row in ((top_k > 0) | (top_p < 1)).nonzero().flatten().tolist():
        ranked = torch.from_numpy(-np.sort(-logits[row].numpy()))
        if top_k[row] > 0:
            ranked = ranked[: max(1, int((ranked >= ranked[top_k[row] - 1]).sum()))]
        if top_p[row] < 1:
            mass = (((ranked - ranked[0]) * scale[row]).exp() * UNIT_MASS).long().cumsum(0)
            needed = math.ceil(float(top_p[row]) * int(mass[-1]))
            ranked = ranked[: int((mass < needed).sum()) + 1]
        cutoff[row] = cutoff[row].maximum(ranked[-1])
    return cutoff
