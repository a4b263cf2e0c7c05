"""Estimates of a step's time, and from them which drafts are worth verifying."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollout.engine.models.layers import Decoder
from rollout.weights.store import WeightStore

_LEAST_GAIN = 1.05  # The estimates are rough, so a smaller one may be a loss.
_HOST_SECONDS = 2e-3  # To stage a step on a GPU. Half of it comes after the model's launch.


@dataclass(frozen=True)
class StepCost:
    """In seconds, on an H100 or on two CPU cores. Only the ratios matter, and only to speed."""

    fixed: float
    per_entry: float
    tile: int = 1  # Entries are padded to a multiple of this.
    per_tile: float = 0.0
    stall: float = 0.0  # What the device idles for in a step that the host must stage first.

    @classmethod
    def of(cls, model: Decoder, store: WeightStore) -> "StepCost":
        """In an MoE layer, entries rarely share experts, so each pays for reading its own."""
        layers, hidden = len(model.blocks), model.head.shape[1]
        routed = sum(3 * hidden * each.inner * each.top_k for each in model.moe_layers)
        dense = model.head, *(each.weight for each in model.linears)
        weights = sum(store[spec].numel() for spec in dense)  # This rank's.
        if store.device.type != "cuda":
            fixed = weights * 4.5e-10 + layers * 5e-4
            per_entry = model.vocab_size * 8e-9 + layers * 1e-5 + routed * 4e-10
            return cls(fixed, per_entry, 16, weights * 3.5e-10)
        per_weight = store.dtype.itemsize / 2.8e12
        per_entry = weights * 1.3e-15 + model.vocab_size * 5e-12 + layers * 3e-7
        device = weights * per_weight + layers * 22e-6
        stall = _HOST_SECONDS - min(device, _HOST_SECONDS / 2)
        return cls(device, per_entry + routed * per_weight, stall=stall)

    def seconds(self, entries: NDArray[np.int64]) -> NDArray[np.float64]:
        tiles = -(-entries // self.tile)
        return np.asarray(self.fixed + self.per_entry * entries + self.per_tile * tiles)


def worthwhile_counts(
    chances: NDArray[np.float64], cost: StepCost, *, spare: int, per_depth: float, stalls: int
) -> NDArray[np.int64]:
    """How many tokens to draft for each row, `spare` in all at most, for most tokens per second.

    The more rows there are, the less a step's fixed cost counts, and the surer a draft must be.
    """
    rows = len(chances)
    likeliest = np.argsort(-chances, axis=None, kind="stable")[:spare]
    row, depth = np.divmod(likeliest, chances.shape[1])
    seconds = cost.seconds(rows + np.arange(len(likeliest) + 1))
    seconds[1:] += stalls * cost.stall + per_depth * (np.maximum.accumulate(depth) + 1)
    speeds = np.append(rows * _LEAST_GAIN, rows + chances[row, depth].cumsum()) / seconds
    return np.bincount(row[: speeds.argmax()], minlength=rows)
