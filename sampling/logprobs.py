"""The one definition of a logprob, which sampling and scoring both report through."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.kernels.backend import Backend

_GROUP = 128


@dataclass(frozen=True)
class Report:
    """Per row, a token and then the likeliest ids. A NaN logprob marks a row with broken logits."""

    ids: Tensor  # int32 [rows, 1 + k]
    logprobs: Tensor  # float32 [rows, 1 + k]
    entropy: Tensor | None = None  # float32 [rows]

    @classmethod
    def joined(cls, parts: list["Report"]) -> "Report":
        entropies = [part.entropy for part in parts if part.entropy is not None]
        return cls(
            torch.cat([part.ids for part in parts]),
            torch.cat([part.logprobs for part in parts]),
            torch.cat(entropies) if entropies else None,
        )


def logit_scale(temperature: float) -> float:
    """The factor on the logits under the softmax. Greedy rollouts report at temperature 1."""
    return 1 / temperature if temperature else 1.0


def report(
    backend: Backend,
    logits: Tensor,
    scale: Tensor,
    tokens: Tensor,
    *,
    top: int = 0,
    cutoff: Tensor | None = None,
    entropy: bool = False,
) -> Report:
    ids = tokens[:, None]
    if top:
        ids = torch.cat((ids, likeliest(logits, top)), 1)
    logprobs = backend.logprobs(logits, scale, ids, cutoff)
    return Report(ids, logprobs, backend.entropy(logits, scale) if entropy else None)


def likeliest(logits: Tensor, count: int) -> Tensor:
    """Each row's ids by falling logit, the lowest id first among equals.

    They lie within the `count` groups that have the largest maxima, so only those are ranked.
    """
    rows, vocab = logits.shape
    if vocab % _GROUP:
        logits = F.pad(logits, (0, -vocab % _GROUP), value=-torch.inf)
    tops = logits.view(rows, -1, _GROUP).amax(-1)
    groups = _largest(tops, torch.arange(tops.shape[1], device=logits.device), count)
    ids = (groups[..., None] * _GROUP + torch.arange(_GROUP, device=logits.device)).flatten(1)
    return _largest(logits.gather(1, ids), ids, count).clamp_max_(vocab - 1).int()


def _largest(values: Tensor, ids: Tensor, count: int) -> Tensor:
    """`topk` leaves ties unspecified, so it is given integers that hold both value and id."""
    bits = (values + 0.0).view(torch.int32)  # The sum turns -0.0 into 0.0.
    rank = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long()
    return -((rank << 32) - ids).topk(min(count, values.shape[1])).values & 0xFFFFFFFF
