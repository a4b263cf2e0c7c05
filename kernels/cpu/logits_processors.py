"""Biases, penalties and banned ids. Each operation rounds once and works on one element."""

import torch
from torch import Tensor

from rollout.kernels.batch import Processors


def process_logits(
    logits: Tensor, counts: Tensor, positions: Tensor, processors: Processors, out: Tensor
) -> None:
    ids, biases = processors.edits[:, 0], processors.edits[:, 1].view(torch.float32)
    columns = zip(positions.tolist(), *(each.tolist() for each in processors[:-1]), strict=True)
    for at, (position, row, depth, _, *_, start, ban_start, end, until) in enumerate(columns):
        own = out[at].copy_(logits[at])
        own[ids[start:ban_start]] += biases[start:ban_start]
        if row >= 0:
            _penalise(own, counts[row], processors.drafted[at + 1 - depth : at + 1], processors, at)
        if position < until:
            own[ids[ban_start:end]] = -torch.inf


def _penalise(logits: Tensor, counts: Tensor, drafted: Tensor, sizes: Processors, at: int) -> None:
    counts = counts.index_add(0, drafted, torch.full_like(drafted, 2))
    seen = counts.nonzero()[:, 0]
    values, times = logits[seen], counts[seen] >> 1
    repetition = sizes.repetition[at].expand_as(values).contiguous()  # A scalar would be inverted.
    values = torch.where(values < 0, values * repetition, values / repetition)
    logits[seen] = values - sizes.frequency[at] * times - sizes.presence[at] * (times > 0)
