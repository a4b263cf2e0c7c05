"""The likeliest ids of each row."""

import torch
import torch.nn.functional as F
from torch import Tensor

_GROUP = 128


def likeliest(logits: Tensor, count: int) -> Tensor:
    """They lie within the `count` groups with the largest maxima, so only those are ranked."""
    rows, vocab = logits.shape
    if vocab % _GROUP:
        logits = F.pad(logits, (0, -vocab % _GROUP), value=-torch.inf)
    maxima = logits.view(rows, -1, _GROUP).amax(-1)
    groups = _largest(maxima, torch.arange(maxima.shape[1]), count)
    ids = (groups[..., None] * _GROUP + torch.arange(_GROUP)).flatten(1)
    return _largest(logits.gather(1, ids), ids, count).clamp_max_(vocab - 1).int()


def _largest(values: Tensor, ids: Tensor, count: int) -> Tensor:
    """`topk` leaves ties unspecified, so it is given integers that hold both value and id."""
    bits = (values + 0.0).view(torch.int32)  # The sum turns -0.0 into 0.0.
    rank = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long()
    return -((rank << 32) - ids).topk(min(count, values.shape[1])).values & 0xFFFFFFFF
