"""The recurrent states on the device. A slot has every layer's, in one run of bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.kernels.recurrent import LayerState, RecurrentHeads
from rollout.weights.store import Allocate

_ALIGNMENT = 128


@dataclass(frozen=True)
class StatePool:
    slots: Tensor  # uint8 [slots, bytes]. Slot 0 is spare: padding names it, and nothing writes it.
    bases: Tensor  # int32 [slots]
    layers: list[LayerState]

    @classmethod
    def carve(
        cls,
        take: Allocate,
        layers: Sequence[RecurrentHeads],
        count: int,
        ring: int,
        dtype: torch.dtype,
    ) -> "StatePool":
        """`ring` is how many tokens a log has room for."""
        fields: list[tuple[tuple[int, ...], torch.dtype]] = [((), torch.int32)]
        for heads in layers:
            fields += [
                ((heads.value, heads.value_dim, heads.key_dim), torch.float32),
                ((ring, heads.key, heads.log_words), torch.float32),
                ((ring, heads.channels), dtype),
            ]
        sizes = [math.prod(shape) * kind.itemsize for shape, kind in fields]
        padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]
        slots = take((count + 1, sum(padded)), torch.uint8)
        bases, *views = (
            part[:, :size].view(kind).view(count + 1, *shape)
            for part, size, (shape, kind) in zip(slots.split(padded, 1), sizes, fields, strict=True)
        )
        return cls(
            slots, bases, [LayerState(*views[at : at + 3]) for at in range(0, len(views), 3)]
        )

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        """(from, to), in order."""
        for source, target in copies:
            self.slots[target].copy_(self.slots[source])
