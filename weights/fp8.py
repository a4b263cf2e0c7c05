"""Where a weight's FP8 blocks lie, and the reading of tensors that come in blocks already.

Blocks are counted from the first row of each of transformers' projections, as in published
checkpoints. So they are the same however the projections are fused or sharded.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from rollout.errors import WeightError
from rollout.kernels.fp8 import BLOCK, blocks_in, dequantise
from rollout.weights.entry import Entry, name_list
from rollout.weights.names import plain_name
from rollout.weights.spec import Part, WeightSpec

_SCALES = "_scale_inv"
_QUANTISED_AT_ONCE = 1 << 26  # Elements, which on a CPU then exist in float32.


def projection_rows(spec: WeightSpec, part: Part) -> int:
    """A part is one projection, unless it is a stack of experts."""
    return spec.shard[0].rows if len(spec.shape) == 3 else part.shape[0]


def block_runs(first: int, stop: int, projection: int, depth: int) -> Iterator[tuple[int, int]]:
    """Cuts rows that are whole blocks into runs that can be quantised at once."""
    most = max(_QUANTISED_AT_ONCE // depth // BLOCK, 1) * BLOCK
    while first < stop:
        count = min(most, projection - first % projection) if projection % BLOCK else most
        yield first, (first := min(first + count, stop))


def band(spec: WeightSpec, tp_size: int) -> int:
    """As `Fp8Weight` defines it, for every rank."""
    rows = np.arange(spec.shape[-2])
    if len(spec.shape) == 3:
        block_starts = rows - rows % spec.shard[0].rows % BLOCK
    else:
        block_starts = np.empty_like(rows)
        for part in spec.parts.values():
            own = np.concatenate([rows[run.start : run.stop : run.step] for run in part.rows])
            block_starts[own] = own[np.arange(len(own)) // BLOCK * BLOCK]
    held = np.stack([block_starts[spec.rank_rows(rank, tp_size)] for rank in range(tp_size)])
    at = np.arange(held.shape[1])
    fitting = (n for n in (128, 64, 32) if (held == held[:, at - at % n + at % 2]).all())
    return next(fitting, 2) if len(at) % 2 == 0 else 1


def with_scales_applied(entries: Iterable[Entry], *, is_stream: bool = False) -> Iterator[Entry]:
    """Each FP8 tensor and its `_scale_inv` become one tensor of the values that they stand for.

    A stream may reuse a tensor's memory for the next, so one that waits for its partner is copied.
    """
    waiting: dict[str, Entry] = {}
    has_scales = False
    for entry in entries:
        is_scale = entry.name.endswith(_SCALES)
        if not (is_scale or entry.is_fp8):
            yield entry
            continue
        name, has_scales = plain_name(entry.name.removesuffix(_SCALES)), has_scales or is_scale
        if (partner := waiting.pop(name, None)) is None:
            if is_stream:
                entry = replace(entry, load=entry.load().clone().detach, collective=False)
            waiting[name] = entry
        else:
            yield _joined(*((partner, entry) if is_scale else (entry, partner)))
    if has_scales and waiting:
        raise WeightError(
            f"each FP8 tensor comes with its {_SCALES}, but these are alone: "
            f"{name_list(each.name for each in waiting.values())}"
        )
    yield from waiting.values()


def _joined(codes: Entry, scales: Entry) -> Entry:
    wanted = *codes.shape[:-2], *map(blocks_in, codes.shape[-2:])
    if len(codes.shape) < 2 or scales.shape != wanted or not codes.is_fp8:
        raise WeightError(
            f"{scales.name} is {list(scales.shape)}, but {codes.name} needs {list(wanted)}: "
            f"a scale for each block of {BLOCK} x {BLOCK}"
        )
    collective = codes.collective or scales.collective
    return Entry(codes.name, codes.shape, partial(_values, codes, scales), collective)


def _values(codes: Entry, scales: Entry) -> Tensor:
    stored = codes.load()
    by_row = scales.load().to(stored.device).float().repeat_interleave(BLOCK, -2)
    return dequantise(stored, by_row[..., : codes.shape[-2], :])
