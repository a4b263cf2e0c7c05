"""Gumbel-max sampling with counter-based noise."""

import numpy as np
import torch
from torch import Tensor

_LOGITS_AT_ONCE = 200_000  # Keeps the temporaries in the processor's cache.


def gumbel(bits: Tensor) -> Tensor:
    """Turns uint32 bits into finite float32 noise.

    Small `bits` give the large noise that lets a rare token win. They stay exact through `log1p`.
    """
    uniform = bits.float().add_(0.5).mul_(2.0**-32).clamp_max_(1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def draw(
    logits: Tensor, scale: Tensor, cutoff: Tensor | None, keys: Tensor, listed: Tensor | None = None
) -> Tensor:
    if listed is not None:
        spread = logits.new_full((len(logits), int(listed.max()) + 1), -torch.inf)
        logits = spread.index_copy_(1, listed, logits)
    at_once = max(1, _LOGITS_AT_ONCE // logits.shape[1])
    parts = [slice(first, first + at_once) for first in range(0, len(logits), at_once)]
    return torch.cat(
        [_draw(logits[s], scale[s], None if cutoff is None else cutoff[s], keys[s]) for s in parts]
    )


def _draw(logits: Tensor, scale: Tensor, cutoff: Tensor | None, keys: Tensor) -> Tensor:
    vocab = logits.shape[1]
    streams = [np.random.Philox(key=key) for key in keys.numpy().view(np.uint64)]
    bits = np.stack([stream.random_raw((vocab + 1) // 2) for stream in streams]).view(np.uint32)
    noisy = gumbel(torch.from_numpy(bits)[:, :vocab]).add_(logits * scale[:, None])
    if (greedy := scale == 0).any():
        noisy[greedy] = logits[greedy]
    if cutoff is not None:
        noisy.masked_fill_(logits < cutoff[:, None], -torch.inf)
    ids = torch.from_numpy(noisy.numpy().argmax(1))
    return torch.where(noisy.gather(1, ids[:, None])[:, 0] > -torch.inf, ids, -1).int()
