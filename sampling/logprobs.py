"""The one definition of a logprob, which sampling and scoring both report through."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.kernels.backend import Backend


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
        ids = torch.cat((ids, backend.likeliest(logits, top)), 1)
    logprobs = backend.logprobs(logits, scale, ids, cutoff)
    return Report(ids, logprobs, backend.entropy(logits, scale) if entropy else None)
