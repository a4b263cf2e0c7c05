"""One record for each weight that the kernels read.

Updates, sharding, LoRA, the pool's host copy and the trainer all work from these records.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.weights.entry import as_rows


class Part(NamedTuple):
    """One of transformers' parameters, as rows of a weight. Several may be fused into one."""

    shape: tuple[int, ...]
    rows: Sequence[range]  # Where the parameter's rows go, from its first to its last.

    def read(self, weight: Tensor) -> Tensor:
        """A view of the weight, if the rows are one range."""
        views = [as_rows(weight)[run.start : run.stop : run.step] for run in self.rows]
        return (views[0] if len(views) == 1 else torch.cat(views)).reshape(self.shape)

    def write(self, weight: Tensor, values: Tensor, first: int = 0) -> None:
        """`values` are the parameter's rows from row `first` on."""
        count = len(values)
        for run in self.rows:
            if some := run[max(first, 0) : max(first + count, 0)]:
                source = values if len(some) == count else values[max(-first, 0) :][: len(some)]
                as_rows(weight)[some.start : some.stop : some.step].copy_(source)
            first -= len(run)


class Section(NamedTuple):
    """Consecutive rows of a weight, which tensor parallelism divides evenly among the ranks."""

    rows: int
    unit: int = 1  # So many stay together, as a head's do. With too few units, ranks share one.


@dataclass(frozen=True)
class WeightSpec:
    name: str
    shape: tuple[int, ...]  # Of all ranks together: [rows], [rows, in] or [experts, rows, in].
    dtype: torch.dtype
    parts: Mapping[str, Part]  # By transformers' name.
    shard: Sequence[Section]  # From the top down, and the same for each expert.
    tied_to: str | None = None  # The weight whose memory it shares.
    fp8: bool = False  # Whether it is stored in FP8 blocks, once rounded to `dtype`.
    by_columns: bool = False  # Whether its outputs, which `shard` lists, are its last axis.

    def rank_rows(self, rank: int, tp_size: int) -> NDArray[np.int64]:
        """The rows, or columns, that a rank holds, of each expert alike, in ascending order."""
        start, runs = 0, []
        for rows, unit in self.shard:
            pieces = min(rows // unit, tp_size)
            first = start + rank * pieces // tp_size * (rows // pieces)
            runs.append(np.arange(first, first + rows // pieces))
            start += rows
        return np.concatenate(runs)

    def rank_shape(self, tp_size: int) -> tuple[int, ...]:
        axis = len(self.shape) - 1 if self.by_columns else int(len(self.shape) == 3)
        return *self.shape[:axis], len(self.rank_rows(0, tp_size)), *self.shape[axis + 1 :]
