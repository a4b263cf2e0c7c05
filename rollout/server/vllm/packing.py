"""How vLLM's sender lays an update's tensors out in broadcasts. No request describes it."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

_ALIGNMENT = 16


class Piece(NamedTuple):
    """Consecutive bytes of one tensor, within one broadcast."""

    tensor: int  # Its index in the update.
    start: int  # In the tensor.
    size: int
    offset: int  # In the broadcast.


Broadcasts = Iterator[list[Piece]]


def unpacked(sizes: Iterable[int]) -> Broadcasts:
    return ([Piece(index, 0, size, 0)] for index, size in enumerate(sizes))


def whole_tensors(sizes: Iterable[int], buffer_bytes: int) -> Broadcasts:
    """Up to vLLM 0.34: no padding, and the tensor that overflows the buffer still goes in it."""
    pieces, filled = [], 0
    for index, size in enumerate(sizes):
        pieces.append(Piece(index, 0, size, filled))
        if (filled := filled + size) > buffer_bytes:
            yield pieces
            pieces, filled = [], 0
    if pieces:
        yield pieces


def split_tensors(sizes: Iterable[int], buffer_bytes: int) -> Broadcasts:
    """From vLLM 0.35: one run of aligned tensors, cut wherever the buffer is full."""
    capacity = buffer_bytes - buffer_bytes % _ALIGNMENT

    def placed() -> Iterator[tuple[int, Piece]]:
        position = 0
        for index, size in enumerate(sizes):
            start = 0
            while start < size:
                broadcast, offset = divmod(position + start, capacity)
                piece = Piece(index, start, min(size - start, capacity - offset), offset)
                yield broadcast, piece
                start += piece.size
            position += size + -size % _ALIGNMENT

    return ([piece for _, piece in run] for _, run in groupby(placed(), lambda pair: pair[0]))
