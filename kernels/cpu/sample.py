"""Gumbel-max sampling with counter-based noise."""

import numpy as np
import torch
from torch import Tensor

from rollout.kernels.history import history_terms


def gumbel(bits: Tensor) -> Tensor:
    """Turns uint32 bits into finite float32 noise.

    Small `bits` give the large noise that lets a rare token win. They stay exact through `log1p`.
    """
    uniform = bits.float().add_(0.5).mul_(2.0**-32).clamp_max_(1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def draw(logits: Tensor, scale: Tensor, cutoff: Tensor | None, keys: Tensor) -> Tensor:
    """Draws one int32 id per row from softmax(logits * scale), among logits >= cutoff.

    A row with scale 0 is greedy. `keys` is int64 [rows, 2] and alone decides the noise. Ties go
    to the lowest id. A row in which every logit is -inf gives -1.
    """
    rows, vocab = logits.shape
    bits = np.zeros((rows, (vocab + 1) // 2), np.uint64)
    key_words = keys.numpy().view(np.uint64)
    for row in np.flatnonzero(scale.numpy()):
        bits[row] = np.random.Philox(key=key_words[row]).random_raw(bits.shape[1])
    noisy = gumbel(torch.from_numpy(bits.view(np.uint32))[:, :vocab]).add_(logits * scale[:, None])
    noisy[scale == 0] = logits[scale == 0]
    if cutoff is not None:
        noisy.masked_fill_(logits < cutoff[:, None], -torch.inf)
    best, ids = noisy.max(-1)
    return torch.where(best > -torch.inf, ids, -1).int()


def advance(state: Tensor, rows: Tensor, positions: Tensor, tokens: Tensor) -> None:
    """Appends a token to some rows of `state`, int64 [rows, (stream, history, last token)]."""
    tokens = tokens.clamp_min(0)
    state[rows, 1] += torch.from_numpy(history_terms(positions.numpy(), tokens.numpy()))
    state[rows, 2] = tokens.long()
