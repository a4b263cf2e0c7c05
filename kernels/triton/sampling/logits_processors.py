"""Biases, penalties and banned ids: one pass over every logit, then one over those with edits."""

import triton
import triton.language as tl
from torch import Tensor

from rollout.kernels.batch import Processors
from rollout.kernels.triton.launch import await_inputs, launch

_TILE, _EDITS_AT_ONCE = tl.constexpr(2048), tl.constexpr(128)
_PENALTY_COLUMNS = ["rows", "depths", "drafted", "repetition", "presence", "frequency"]
_EDIT_COLUMNS = ["bias_starts", "ban_starts", "ban_ends", "banned_until", "edits", "positions"]


@triton.jit
def _penalised(
    values: tl.tensor, ids: tl.tensor, live: tl.tensor, nth: tl.tensor, counts: tl.tensor,
    rows: tl.tensor, depths: tl.tensor, drafted: tl.tensor,
    repetition: tl.tensor, presence: tl.tensor, frequency: tl.tensor, VOCAB: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row = tl.load(rows + nth).to(tl.int64)
    if row >= 0:
        count = tl.load(counts + row * VOCAB + ids, live, 0)
        for back in range(tl.load(depths + nth)):
            count += tl.where(ids == tl.load(drafted + nth - back), 2, 0)
        factor, times = tl.load(repetition + nth) + tl.zeros_like(values), count >> 1
        changed = tl.where(values < 0, values * factor, tl.div_rn(values, factor))
        changed -= tl.load(frequency + nth) * times.to(tl.float32)
        changed -= tl.load(presence + nth) * (times > 0).to(tl.float32)
        values = tl.where(count != 0, changed, values)
    return values


@triton.jit(do_not_specialize_on_alignment=_PENALTY_COLUMNS)
def _penalise(
    logits: tl.tensor, out: tl.tensor, counts: tl.tensor,
    rows: tl.tensor, depths: tl.tensor, drafted: tl.tensor,
    repetition: tl.tensor, presence: tl.tensor, frequency: tl.tensor, VOCAB: tl.constexpr,
) -> None:  # fmt: skip
    await_inputs()
    nth, ids = tl.program_id(1).to(tl.int64), tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    values = _penalised(
        tl.load(logits + nth * VOCAB + ids, ids < VOCAB, 0.0), ids, ids < VOCAB, nth, counts,
        rows, depths, drafted, repetition, presence, frequency, VOCAB,
    )  # fmt: skip
    tl.store(out + nth * VOCAB + ids, values, ids < VOCAB)


@triton.jit(do_not_specialize_on_alignment=_PENALTY_COLUMNS + _EDIT_COLUMNS)
def _edit(
    logits: tl.tensor, out: tl.tensor, counts: tl.tensor,
    rows: tl.tensor, depths: tl.tensor, drafted: tl.tensor,
    repetition: tl.tensor, presence: tl.tensor, frequency: tl.tensor,
    bias_starts: tl.tensor, ban_starts: tl.tensor, ban_ends: tl.tensor, banned_until: tl.tensor,
    edits: tl.tensor, positions: tl.tensor, VOCAB: tl.constexpr,
) -> None:  # fmt: skip
    """A bias comes before the penalties, so a biased logit is computed again from the start."""
    await_inputs()
    nth = tl.program_id(0).to(tl.int64)
    ban_start, ban_end = tl.load(ban_starts + nth), tl.load(ban_ends + nth)
    for first in range(tl.load(bias_starts + nth), ban_start, _EDITS_AT_ONCE):
        edit = first + tl.arange(0, _EDITS_AT_ONCE)
        live = edit < ban_start
        ids = tl.load(edits + 2 * edit, live, 0)
        biases = tl.load(edits + 2 * edit + 1, live, 0).to(tl.float32, bitcast=True)
        values = _penalised(
            tl.load(logits + nth * VOCAB + ids) + biases, ids, live, nth, counts,
            rows, depths, drafted, repetition, presence, frequency, VOCAB,
        )  # fmt: skip
        tl.store(out + nth * VOCAB + ids, values, live)
    tl.debug_barrier()  # A banned id may have a bias too.
    if tl.load(positions + nth) < tl.load(banned_until + nth):
        for first in range(ban_start, ban_end, _EDITS_AT_ONCE):
            edit = first + tl.arange(0, _EDITS_AT_ONCE)
            ids = tl.load(edits + 2 * edit, edit < ban_end, 0)
            tl.store(out + nth * VOCAB + ids, float("-inf"), edit < ban_end)


def process_logits(
    logits: Tensor, counts: Tensor, positions: Tensor, processors: Processors, out: Tensor
) -> None:
    (rows, vocab), penalties = logits.shape, processors[: len(_PENALTY_COLUMNS)]
    grid = triton.cdiv(vocab, _TILE.value), rows
    launch(_penalise, grid, logits, out, counts, *penalties, vocab, num_warps=4)
    launch(_edit, (rows,), logits, out, counts, *processors, positions, vocab, num_warps=4)
