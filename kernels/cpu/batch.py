"""What moves a batch from one decode step to the next."""

import torch
from torch import Tensor

from rollout.kernels.batch import DONE, LAST_DRAWN, Draws
from rollout.kernels.history import history_terms
from rollout.kernels.layout import PAGE


def next_inputs(columns: Tensor, state: Tensor) -> Tensor:
    tokens, rows, positions, _ = columns[:4]
    slots, next_pages = columns[4:].chunk(2)
    resolved = torch.where(tokens == LAST_DRAWN, state[rows, 2], tokens).int()
    is_live = (resolved != DONE) & (rows > 0)
    inputs = torch.vstack((resolved * is_live, is_live, positions, slots))
    tokens.fill_(LAST_DRAWN)
    positions += 1
    slots.copy_(torch.where(positions % PAGE == 0, next_pages * PAGE, slots + 1))
    return inputs


def record(ring: Tensor, cursors: Tensor, values: Tensor, lengths: Tensor | None = None) -> None:
    ring[cursors[cursors >= 0] % len(ring), : values.shape[1]] = values[cursors >= 0]


def advance(state: Tensor, draws: Draws, tokens: Tensor, counts: Tensor | None) -> None:
    rows, positions, cursors, strides, stop_ids = draws
    is_done = (tokens < 0) | (stop_ids == tokens).any(0) | (state[rows, 2] == DONE)
    tokens = tokens.clamp_min(0)
    state[rows, 1] += torch.from_numpy(history_terms(positions.numpy(), tokens.numpy()))
    state[rows, 2] = tokens.masked_fill(is_done, DONE).long()
    if counts is not None:
        counts[rows[rows < len(counts)], tokens[rows < len(counts)]] += 2
    positions += 1
    cursors += strides
