"""Log-softmax at chosen ids, and entropy."""

import torch
from torch import Tensor


def logprobs(logits: Tensor, scale: Tensor, ids: Tensor, cutoff: Tensor | None) -> Tensor:
    shifted = _shifted(logits, scale, cutoff)
    picked = shifted.gather(1, ids.long().clamp_min(0)).masked_fill_(ids < 0, torch.nan)
    return picked - _row_sums(shifted.exp_()).log().float()[:, None]


def entropy(logits: Tensor, scale: Tensor) -> Tensor:
    shifted = _shifted(logits, scale, None)
    mass = shifted.exp()
    total = _row_sums(mass)
    return (total.log() + _row_sums(torch.where(mass > 0, -shifted * mass, 0)) / total).float()


def _shifted(logits: Tensor, scale: Tensor, cutoff: Tensor | None) -> Tensor:
    scaled = logits * scale[:, None]
    if cutoff is not None:
        scaled.masked_fill_(logits < cutoff[:, None], -torch.inf)
    return scaled.sub_(scaled.amax(-1, keepdim=True))


def _row_sums(terms: Tensor) -> Tensor:
    """In float64. NumPy sums each row alone, where torch may split a long one among threads."""
    return torch.from_numpy(terms.numpy().sum(-1)).double()
