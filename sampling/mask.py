"""Sets of token ids, one per position: as bits on the device, and compactly on the host."""

from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout.kernels.cuda.copies import upload
from rollout.kernels.layout import unroll


def bit_words(vocab_size: int) -> int:
    """How many int32 words hold a bit for each id. Id `i` is bit `i % 32` of word `i // 32`."""
    return -(-vocab_size // 32)


def unpack(bits: Tensor, vocab_size: int) -> Tensor:
    """From int32 [rows, words] to bool [rows, vocabulary]."""
    places = torch.arange(8, dtype=torch.uint8, device=bits.device)
    kept = (bits.view(torch.uint8)[..., None] >> places).bitwise_and_(1)
    return kept.view(torch.bool).flatten(1)[:, :vocab_size]


def _ids_in(words: NDArray[Any]) -> NDArray[np.int32]:
    return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")).astype(np.int32)


class Mask(Sequence[NDArray[np.int32]]):
    """The ids that could have been drawn at each position. `mask[i]` is an ascending array.

    A position takes four bytes per id or one bit per id of the vocabulary, whichever is less.
    """

    _words: NDArray[np.int32]
    _starts: NDArray[np.int64]
    _vocab_size: int

    def __init__(self, words: NDArray[np.int32], sizes: NDArray[np.int64], vocab_size: int) -> None:
        """`words` holds a run of `sizes[i]` for each position. An empty run keeps every id."""
        self._words, self._vocab_size = words, vocab_size
        self._starts = np.append(0, np.cumsum(sizes))

    @property
    def nbytes(self) -> int:
        return self._words.nbytes + self._starts.nbytes

    def __len__(self) -> int:
        return len(self._starts) - 1

    @overload
    def __getitem__(self, index: int) -> NDArray[np.int32]: ...
    @overload
    def __getitem__(self, index: slice) -> "Mask": ...
    def __getitem__(self, index: int | slice) -> "NDArray[np.int32] | Mask":
        if isinstance(index, slice):
            sizes = np.diff(self._starts)[index]
            position, nth = unroll(sizes)
            words = self._words[self._starts[:-1][index][position] + nth]
            return Mask(words, sizes, self._vocab_size)
        run = self._words[self._starts[:-1][index] : self._starts[1:][index]]
        if len(run) == 0:
            return np.arange(self._vocab_size, dtype=np.int32)
        return _ids_in(run) if len(run) == bit_words(self._vocab_size) else run.copy()

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Mask)
            and np.array_equal(self._starts, other._starts)
            and np.array_equal(self._words, other._words)
        )

    def __repr__(self) -> str:
        return f"<Mask of {len(self)} positions in {self.nbytes} bytes>"


def mask_of(positions: Iterable[NDArray[np.int32] | None], vocab_size: int) -> Mask:
    """Each position is some ids of the vocabulary, or None for all of them."""
    width, runs = bit_words(vocab_size), []
    for ids in positions:
        if ids is not None and len(ids) >= width:
            kept = np.zeros(32 * width, bool)
            kept[ids] = True
            ids = np.packbits(kept, bitorder="little").view(np.int32)
        runs.append(np.empty(0, np.int32) if ids is None else ids)
    sizes = np.array([len(run) for run in runs], np.int64)
    return Mask(np.concatenate([np.empty(0, np.int32), *runs]), sizes, vocab_size)


def joined(masks: Sequence[Mask]) -> Mask:
    sizes = np.concatenate([np.diff(each._starts) for each in masks])
    return Mask(np.concatenate([each._words for each in masks]), sizes, masks[0]._vocab_size)


def vocab_size_of(mask: Mask) -> int:
    return mask._vocab_size


def keeps(mask: Mask, tokens: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Whether each position keeps its token."""
    position, ids, dense = _parts(mask)
    kept: NDArray[np.bool_] = np.diff(mask._starts) == 0
    kept[position[ids == tokens[position]]] = True
    word, bit = np.divmod(tokens[dense], 32)
    kept[dense] = mask._words[mask._starts[dense] + word] >> bit & 1
    return kept


def apply_mask(mask: Mask, logits: Tensor) -> None:
    """Sets the logit of each id that its position does not keep to -inf."""
    (position, ids, dense), size, device = _parts(mask), mask._vocab_size, logits.device
    kept = upload(np.diff(mask._starts) == 0, device)[:, None].repeat(1, size)
    kept.view(-1).index_fill_(0, upload(position * size + ids, device), True)
    if len(dense):
        bits = mask._words[mask._starts[dense, None] + np.arange(bit_words(size))]
        kept.index_copy_(0, upload(dense, device), unpack(upload(bits, device), size))
    logits.masked_fill_(kept.logical_not_(), -torch.inf)


def _parts(mask: Mask) -> tuple[NDArray[np.int64], NDArray[np.int32], NDArray[np.int64]]:
    """Every listed id after its position, and then the positions that are held as bits."""
    sizes = np.diff(mask._starts)
    is_dense = sizes == bit_words(mask._vocab_size)
    position, nth = unroll(sizes * ~is_dense)
    return position, mask._words[mask._starts[position] + nth], np.flatnonzero(is_dense)
