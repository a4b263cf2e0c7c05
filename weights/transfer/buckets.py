"""Packs tensors into buckets of a fixed size, and unpacks them. A large tensor spans buckets."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor

from rollout import checks
from rollout.errors import TransferError, WeightError
from rollout.weights.entry import Entry, as_rows
from rollout.weights.update import Update


class Piece(NamedTuple):
    """Consecutive rows of one tensor. A bucket's pieces lie end to end."""

    name: str
    shape: tuple[int, ...]
    first_row: int
    rows: int

    @classmethod
    def parse(cls, item: Any) -> "Piece":
        name, shape, first_row, rows = item
        first_row = checks.integer("first_row", first_row, 0, TransferError)
        return cls(name, tuple(shape), first_row, checks.integer("rows", rows, 1, TransferError))

    @property
    def row_shape(self) -> tuple[int, ...]:
        return self.shape[2:] if len(self.shape) == 3 else self.shape[1:]

    @property
    def elements(self) -> int:
        return self.rows * math.prod(self.row_shape)


def pack(entries: Iterable[Entry], claim: Callable[[], Tensor]) -> Iterator[list[Piece]]:
    """Yields the contents of each bucket when it is filled. `claim` gives the next, flat, bucket.

    A tensor is copied out before the next one is asked for, so a source may reuse its memory.
    """
    bucket, pieces = claim(), list[Piece]()
    for entry in entries:
        tensor = as_rows(entry.load())
        first, width = 0, math.prod(tensor.shape[1:])
        if not tensor.ndim or not tensor.numel():
            raise WeightError(f"{entry.name} has shape {list(entry.shape)}, which no weight has")
        while first < len(tensor):
            if rows := min(len(tensor) - first, len(bucket) // width):
                bucket[: rows * width].view(rows, *tensor.shape[1:]).copy_(
                    tensor[first : first + rows]
                )
                pieces.append(Piece(entry.name, entry.shape, first, rows))
                bucket, first = bucket[rows * width :], first + rows
            elif pieces:
                yield pieces
                bucket, pieces = claim(), []
            else:
                raise WeightError(f"one row of {entry.name} exceeds a bucket; raise bucket_bytes")
    if pieces:
        yield pieces


def check_pieces(pieces: list[Piece], update: Update) -> None:
    update.check(
        [(piece.name, piece.shape) for piece in pieces if not piece.first_row], whole=False
    )
    for piece in pieces:
        if not update.accepts_rows(piece.name, piece.shape, piece.first_row, piece.rows):
            raise TransferError(f"the rows of {piece.name} came out of order")


def unpack(bucket: Tensor, pieces: list[Piece], update: Update) -> None:
    for piece, flat in zip(pieces, bucket.split([each.elements for each in pieces]), strict=True):
        update.write(piece.name, flat.view(piece.rows, *piece.row_shape))
