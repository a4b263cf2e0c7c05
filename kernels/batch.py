"""What the device holds of a batch, so that it can go from step to step without the host."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # The scheduler reads this file, and needs no torch.
    from torch import Tensor

LAST_DRAWN = -1
"""As an input token: the one that its row drew in an earlier step, which the host has not seen."""

DONE = -1
"""As a row's last token on the device: it has drawn a stop id, or could draw nothing."""

LISTED_STOP_IDS = 8
"""How many of a row's stop ids the device checks. The host checks them all."""


class Draws(NamedTuple):
    """For each row of the logits, as int32 on the device: what `advance` reads and moves on."""

    rows: Tensor  # Whose state it advances. A drafted token and padding have the spare row.
    positions: Tensor  # Of the token that is drawn.
    cursors: Tensor  # The record of the result ring that it fills, or -1 for none.
    strides: Tensor  # What its cursor moves by.
    stop_ids: Tensor  # [LISTED_STOP_IDS, rows of the logits], padded with -1


class Processors(NamedTuple):
    """For each row of the logits: its biases, penalties and banned ids."""

    rows: Tensor  # Whose token counts penalise it, or -1.
    depths: Tensor  # How many drafted tokens come before it, which are not in the counts.
    drafted: Tensor  # The last of those. The others are in the rows just before.
    repetition: Tensor  # This and the next two are float32.
    presence: Tensor
    frequency: Tensor
    bias_starts: Tensor  # Its biases are `edits[bias_start:ban_start]`,
    ban_starts: Tensor  # and its banned ids `edits[ban_start:ban_end]`.
    ban_ends: Tensor
    banned_until: Tensor  # The first position at which they are allowed.
    edits: Tensor  # [edits, (id, the bits of a float32 bias)]
