"""The one definition of a logprob, which sampling, scoring and training all report through."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.backend import Backend


class Report(NamedTuple):
    """One row per token, as tensors or as arrays. A NaN logprob marks broken logits."""

    ids: Any  # int32 [rows, 1 + top]: the token, and then the likeliest ids.
    logprobs: Any  # float32 [rows, 1 + top + chosen]: of those, and then of the chosen ids.
    entropy: Any = None  # float32 [rows]

    @classmethod
    def joined(cls, parts: list["Report"]) -> "Report":
        columns = zip(*parts, strict=True)
        return cls(*(None if each[0] is None else torch.cat(each) for each in columns))

    def map(self, change: Callable[[Any], Any]) -> "Report":
        return Report(*(None if each is None else change(each) for each in self))


def logit_scale(temperature: float) -> float:
    """The factor on the logits under the softmax. Greedy rollouts report at temperature 1."""
    return 1 / temperature if temperature else 1.0


def joined_ids(tables: Sequence[NDArray[np.int32]]) -> NDArray[np.int32]:
    """Several [tokens, ids] as one `chosen` for `report`. A narrower one is padded with id 0."""
    widest = max(each.shape[1] for each in tables)
    return np.concatenate([np.pad(each, ((0, 0), (0, widest - each.shape[1]))) for each in tables])


def head_logits(
    backend: Backend,
    hidden: Tensor,
    head: Tensor,
    cap: float | None,
    vocab_limit: int | None,
    out: Tensor | None = None,
) -> Tensor:
    logits = backend.logits(hidden, head, out)
    if cap is not None:
        backend.soft_cap(logits, cap)
    if vocab_limit is not None:
        logits[:, vocab_limit:].fill_(-torch.inf)
    return logits


def head_values(backend: Backend, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A reward or value model's float32 output for each row. The head is repeated to 16 columns,
    as a BLAS library has other kernels for a single one, whose sums may follow the row's place."""
    values = backend.logits(hidden, weight.repeat(16, 1))[:, 0]
    return values.contiguous() if bias is None else values + bias.float()


def report(
    backend: Backend,
    logits: Tensor,
    scale: Tensor,
    tokens: Tensor,
    *,
    top: int = 0,
    chosen: Tensor | None = None,
    cutoff: Tensor | None = None,
    entropy: bool = False,
) -> Report:
    ids = tokens[:, None]
    if top:
        ids = torch.cat((ids, backend.likeliest(logits, top)), 1)
    wanted = ids if chosen is None or not chosen.shape[1] else torch.cat((ids, chosen), 1)
    logprobs = backend.logprobs(logits, scale, wanted, cutoff)
    return Report(ids, logprobs, backend.entropy(logits, scale) if entropy else None)
