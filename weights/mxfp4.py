"""Expands the experts of gpt-oss's published checkpoints, which are in MXFP4, as they are read.

`_blocks` [experts, outputs, inputs / 32, 16] has two e2m1 codes in a byte, the lower four bits
first. `_scales` has a biased power of two for each 32. Their products are exact in bfloat16.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from rollout.errors import WeightError
from rollout.weights.entry import Entry, name_list
from rollout.weights.names import is_mxfp4

_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
_BLOCK_BYTES, _EXPONENT_BIAS = 16, 127


def with_mxfp4_expanded(entries: Iterable[Entry], *, is_stream: bool = False) -> Iterator[Entry]:
    """A stream may reuse a tensor's memory, so one that waits for its partner is copied."""
    waiting: dict[str, Entry] = {}
    for entry in entries:
        name = entry.name.rpartition("_")[0]
        if not is_mxfp4(entry.name):
            yield entry
        elif (partner := waiting.pop(name, None)) is not None:
            yield _joined(name, *sorted((entry, partner), key=lambda each: each.name))
        elif is_stream:
            waiting[name] = replace(entry, load=entry.load().clone().detach, collective=False)
        else:
            waiting[name] = entry
    if waiting:
        raise WeightError(
            "MXFP4 comes as _blocks and _scales, but these are alone: "
            f"{name_list(each.name for each in waiting.values())}"
        )


def _joined(name: str, blocks: Entry, scales: Entry) -> Entry:
    if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _BLOCK_BYTES):
        raise WeightError(
            f"{blocks.name} is {list(blocks.shape)} and {scales.name} {list(scales.shape)}, but "
            f"MXFP4 has a scale for each {_BLOCK_BYTES} bytes of each expert's output"
        )
    experts, outputs, count = scales.shape
    shape = experts, count * 2 * _BLOCK_BYTES, outputs
    load = partial(_values, blocks, scales, shape)
    return Entry(name, shape, load, blocks.collective or scales.collective)


def _values(blocks: Entry, scales: Entry, shape: tuple[int, ...]) -> Tensor:
    """[experts, inputs, outputs], as transformers has them."""
    codes, exponents = blocks.load(), scales.load()
    signed = [sign * each for sign in (1, -1) for each in _MAGNITUDES]
    by_byte = [(low, high) for high in signed for low in signed]
    pairs = codes.new_tensor(by_byte, dtype=torch.bfloat16)
    powers = pairs.new_tensor([2.0 ** (n - _EXPONENT_BIAS) for n in range(255)] + [torch.nan])
    values = pairs.new_empty(shape)
    for own, some, by_block in zip(values, codes, exponents.to(codes.device), strict=True):
        own.copy_((pairs[some.int()].flatten(2) * powers[by_block.int(), None]).flatten(1).T)
    return values
