"""Packs tensors into buckets of a fixed size, and unpacks them. A large tensor spans buckets."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from rollout.errors import TransferError, WeightError
from rollout.weights.entry import Entry, as_rows
from rollout.weights.names import is_choice_bias
from rollout.weights.update import Update


class Segment(NamedTuple):
    """Consecutive rows of one tensor. A bucket's segments lie end to end."""

    name: str
    shape: tuple[int, ...]
    first_row: int
    rows: int

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[2:] if len(self.shape) == 3 else self.shape[1:]

    def elements(self, dtype: torch.dtype) -> int:
        """How many it takes in a bucket of this dtype."""
        each = 4 // dtype.itemsize if is_choice_bias(self.name) else 1
        return self.rows * math.prod(self.row_shape) * each


def pack(entries: Iterable[Entry], claim: Callable[[], Tensor]) -> Iterator[list[Segment]]:
    """Yields the contents of each bucket when it is filled. `claim` gives the next, flat, bucket.

    A tensor is copied out before the next one is asked for, so a source may reuse its memory.
    """
    bucket, segments = claim(), list[Segment]()
    for entry in entries:
        tensor = as_rows(entry.load())
        if is_choice_bias(entry.name):  # Its float32 bits travel as they are.
            tensor = tensor.float().contiguous().unsqueeze(-1).view(bucket.dtype)
        first, width = 0, math.prod(tensor.shape[1:])
        if not tensor.ndim or not tensor.numel():
            raise WeightError(f"{entry.name} has shape {list(entry.shape)}, which no weight has")
        while first < len(tensor):
            if rows := min(len(tensor) - first, len(bucket) // width):
                bucket[: rows * width].view(rows, *tensor.shape[1:]).copy_(
                    tensor[first : first + rows]
                )
                segments.append(Segment(entry.name, entry.shape, first, rows))
                bucket, first = bucket[rows * width :], first + rows
            elif segments:
                yield segments
                bucket, segments = claim(), []
            else:
                raise WeightError(f"one row of {entry.name} exceeds a bucket; raise bucket_bytes")
    if segments:
        yield segments


def check_segments(segments: list[Segment], update: Update) -> None:
    update.check([(each.name, each.shape) for each in segments if not each.first_row], whole=False)
    for name, shape, first_row, rows in segments:
        if first_row < 0 or rows < 1 or not update.accepts_rows(name, shape, first_row, rows):
            raise TransferError(f"the rows of {name} came out of order")


def unpack(bucket: Tensor, segments: list[Segment], update: Update) -> None:
    sizes = [each.elements(bucket.dtype) for each in segments]
    for segment, flat in zip(segments, bucket.split(sizes), strict=True):
        values = flat.clone().view(torch.float32) if is_choice_bias(segment.name) else flat
        update.write(segment.name, values.view(segment.rows, *segment.row_shape))
