"""Repetition, presence and frequency penalties."""

import torch
from torch import Tensor


def penalise(logits: Tensor, rows: Tensor, past: Tensor, bounds: Tensor, sizes: Tensor) -> None:
    """Changes the logits of these rows at the ids that came before, and reads no others.

    Each operation rounds once and works on one element, so no row depends on another.

    Args:
        past: [rows, places], each row's tokens and then anything.
        bounds: [rows, (start, end)] of the output within `past`.
        sizes: [rows, (repetition, presence, frequency)].
    """
    (start, end), (repetition, presence, frequency) = bounds.split(1, 1), sizes.split(1, 1)
    places = torch.arange(past.shape[1], device=past.device)
    ids = torch.where(places < end, past, past[:, :1]).long()
    in_output = ((start <= places) & (places < end)).int()
    counts = in_output.new_zeros(len(rows), logits.shape[1])
    counts = counts.scatter_add_(1, ids, in_output).gather(1, ids)

    cells = ids.add_(rows[:, None] * logits.shape[1])
    values = logits.take(cells)
    values = torch.where(values < 0, values * repetition, values / repetition)
    values = values - frequency * counts - presence * (counts > 0)
    logits.view(-1).scatter_(0, cells.flatten(), values.flatten())  # Repeats write equal values.
