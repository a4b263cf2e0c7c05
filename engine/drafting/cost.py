"""A step's time as measured on this machine, and from it which drafts are worth verifying."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

LEAST_GAIN = 1.05  # The estimates are rough, so a smaller one may be a loss.
_REPEATS = 3


@dataclass(frozen=True)
class StepCost:
    """In seconds, for contexts of one token. Only the ratios matter, and only to speed."""

    sizes: Sequence[int]  # Entries are padded to one of these, or are more than all.
    times: Sequence[float]
    stall: float = 0.0  # What the device idles for in a step that the host must stage first.

    @classmethod
    def measured(
        cls, time: Callable[[int], tuple[float, float]], sizes: Sequence[int]
    ) -> "StepCost":
        """`time` gives the seconds to stage a step of some size, and to run it. The host's other
        work for a step is taken to be as much again as that staging."""
        staging, running = np.min([[*map(time, sizes)] for _ in range(_REPEATS)], 0).T
        return cls(sizes, np.maximum.accumulate(running).tolist(), 2 * staging[0])

    def seconds(self, entries: NDArray[np.int64] | int) -> NDArray[np.float64]:
        sizes, times = self.sizes, np.asarray(self.times)
        beyond = np.maximum(entries - np.int64(sizes[-1]), 0) * (times[-1] - times[0]) / sizes[-1]
        return np.asarray(times[np.searchsorted(sizes[:-1], entries)] + beyond)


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
    speeds = np.append(rows * LEAST_GAIN, rows + chances[row, depth].cumsum()) / seconds
    return np.bincount(row[: speeds.argmax()], minlength=rows)
