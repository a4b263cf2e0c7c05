"""The recurrence. One kernel serves decode, prefill and the trainer, with the matrix in registers.

Rows of a head's matrix are independent, so a program takes some bands of 16. A band is a tuple of
blocks, 32 keys wide, whose shape makes Triton give each row to 8 lanes of one warp. A product with
a key then takes three shuffles and no shared memory, and adds in one order whatever the launch.

A token's record for one key head is float32: the key, the values, the gates (each value head's
decay, then each one's beta, then key @ query) and the query. Deltas take the values' place, so the
record's front is what the log keeps. Mamba2's records come with their deltas, and only decays.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from rollout.kernels import recurrent
from rollout.kernels.recurrent import DeltaHeads, LayerState, RecurrentHeads
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.launch import await_inputs, launch, prefetch_run

GATE_WORDS, RUN_WORDS = tl.constexpr(recurrent.GATE_WORDS), tl.constexpr(recurrent.RUN_WORDS)
_FOLD = tl.constexpr(recurrent.FOLD)
_BAND, _BLOCK = tl.constexpr(16), tl.constexpr(32)
_PREFETCHED = tl.constexpr(12)  # Records that are on their way to L2.
_WARP = tl.constexpr(32)
_MOST_KEYS = 640  # Over all of a program's bands. Any more would spill registers.


@triton.jit(
    do_not_specialize=["entries", "slot_stride"],
    do_not_specialize_on_alignment=["positions", "is_live"],
)
def _choose_folds(
    runs: tl.tensor, positions: tl.tensor, is_live: tl.tensor, bases: tl.tensor, spans: tl.tensor,
    entries: tl.tensor, slot_stride: tl.tensor,
) -> None:  # fmt: skip
    await_inputs()
    entry = tl.program_id(0) * _WARP + tl.arange(0, _WARP)
    run, span, exists = runs + entry * RUN_WORDS, spans + entry * RUN_WORDS, entry < entries
    first = tl.load(run, exists, 0)
    start = tl.load(positions + first)
    count = tl.where(tl.load(is_live + first) > 0, tl.load(run + 2, exists, 0), 0)
    base, fold = start * 0, start * 0 - 1
    if bases is not None:
        own = bases + tl.load(run + 1, exists, 0).to(tl.int64) * slot_stride
        base, target = tl.load(own, (count > 0) & (start > 0), 0), start + tl.load(run + 3, exists)
        fold = tl.where(target - base >= _FOLD, target, -1)
        tl.store(own, tl.maximum(base, fold), count > 0)
    tl.store(span, start, exists)
    tl.store(span + 1, base, exists)
    tl.store(span + 2, count, exists)
    tl.store(span + 3, fold, exists)


@triton.jit
def _load_every(at: tl.tensor, STRIDE: tl.constexpr, COUNT: tl.constexpr) -> tl.tuple:
    loaded: tl.tuple = ()
    for nth in tl.static_range(COUNT):
        loaded += (tl.load(at + nth * STRIDE),)
    return loaded


@triton.jit
def _store_by_row(at: tl.tensor, values: tl.tensor) -> None:
    """From the lanes that hold them. `tl.store` would first move them through shared memory."""
    if cuda_capability_geq(8):
        tl.inline_asm_elementwise(
            "st.global.b32 [$1], $2; mov.b32 $0, 0;", "=r,l,r",
            [at, values.to(tl.int32, bitcast=True)], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip
    else:
        tl.store(at, values)


@triton.jit
def _save(at: tl.tensor, bands: tl.tuple, BANDS: tl.constexpr, KEY_DIM: tl.constexpr) -> None:
    for band in tl.static_range(BANDS):
        for block in tl.static_range(KEY_DIM // _BLOCK):
            tl.store(at + (band * _BAND * KEY_DIM + block * _BLOCK), bands[band][block])


@triton.jit
def _product(band: tl.tuple, vector: tl.tuple, BLOCKS: tl.constexpr) -> tl.tensor:
    terms = band[0] * vector[0]
    for block in tl.static_range(1, BLOCKS):
        terms = tl.fma(band[block], vector[block], terms)
    return tl.sum(terms, 1)


@triton.jit
def _updated(
    bands: tl.tuple, key: tl.tuple, deltas: tl.tuple, decay: tl.tensor,
    BANDS: tl.constexpr, BLOCKS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    updated: tl.tuple = ()
    for band in tl.static_range(BANDS):
        blocks: tl.tuple = ()
        for block in tl.static_range(BLOCKS):
            blocks += (tl.fma(key[block], deltas[band][:, None], bands[band][block] * decay),)
        updated += (blocks,)
    return updated


@triton.jit
def _load_token(
    record: tl.tensor, lane: tl.tensor, value_at: tl.tensor, member: tl.tensor,
    BETAS: tl.constexpr, GATES: tl.constexpr, BLOCKS: tl.constexpr, BANDS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    gates = record + GATES
    return (
        _load_every(record + lane, _BLOCK, BLOCKS),
        _load_every(record + lane + (GATES + GATE_WORDS), _BLOCK, BLOCKS),
        _load_every(record + value_at, _BAND, BANDS),
        tl.load(gates + member), tl.load(gates + member + BETAS), tl.load(gates + 2 * BETAS),
    )  # fmt: skip


@triton.jit(do_not_specialize=["first_run"], do_not_specialize_on_alignment=["runs"])
def _recur(
    records: tl.tensor, out: tl.tensor, runs: tl.tensor, spans: tl.tensor, first_run: tl.tensor,
    matrices: tl.tensor, log: tl.tensor, SLOT_WORDS: tl.constexpr, RING: tl.constexpr,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BANDS: tl.constexpr, AHEAD: tl.constexpr, CORRECTS: tl.constexpr,
) -> None:  # fmt: skip
    """A token is loaded into registers so many tokens `AHEAD` of its use. The delta rule
    `CORRECTS` a value by what the matrix recalls for its key, and Mamba2 does not."""
    GATES: tl.constexpr = KEY_DIM + GROUP * VALUE_DIM
    LOGGED: tl.constexpr = GATES + GATE_WORDS
    WORDS: tl.constexpr = LOGGED + KEY_DIM
    STRIDE: tl.constexpr = KEY_HEADS * WORDS
    OUTPUTS: tl.constexpr = KEY_HEADS * GROUP * VALUE_DIM
    PROGRAMS: tl.constexpr = OUTPUTS // (BANDS * _BAND)
    BLOCKS: tl.constexpr = KEY_DIM // _BLOCK
    BETAS: tl.constexpr = GROUP if CORRECTS else 0
    run = (first_run + tl.program_id(0) // PROGRAMS) * RUN_WORDS
    start, base = tl.load(spans + run), tl.load(spans + run + 1)
    count, fold = tl.load(spans + run + 2), tl.load(spans + run + 3)
    token, slot = tl.load(runs + run).to(tl.int64), tl.load(runs + run + 1).to(tl.int64)
    if count == 0:
        if tl.program_id(0) == tl.num_programs(0) - 1:
            await_inputs()  # The next kernel waits for this one alone, so this may not end first.
        return
    first_row = tl.program_id(0) % PROGRAMS * (BANDS * _BAND)
    key_head, member = first_row // (GROUP * VALUE_DIM), first_row // VALUE_DIM % GROUP
    row = first_row + tl.arange(0, _BAND)
    lane = tl.broadcast_to(tl.arange(0, _BLOCK)[None, :], (_BAND, _BLOCK))
    value_at = KEY_DIM + row - key_head * (GROUP * VALUE_DIM)

    bands: tl.tuple = ()
    for _ in tl.static_range(BANDS):
        bands += ((tl.zeros((_BAND, _BLOCK), tl.float32),) * BLOCKS,)
    if matrices is not None:
        saved = matrices + slot * SLOT_WORDS + (row[:, None] * KEY_DIM + lane)
        ring = log + slot * SLOT_WORDS + key_head * LOGGED
        if base > 0:
            loaded: tl.tuple = ()
            for band in tl.static_range(BANDS):
                loaded += (_load_every(saved + band * _BAND * KEY_DIM, _BLOCK, BLOCKS),)
            bands = loaded
        for position in range(base, start):
            prefetch_run(ring + position % RING * (KEY_HEADS * LOGGED), 4 * LOGGED)
        for position in range(base, start):
            if position == fold:
                _save(saved, bands, BANDS, KEY_DIM)
            logged = ring + position % RING * (KEY_HEADS * LOGGED)
            bands = _updated(
                bands, _load_every(logged + lane, _BLOCK, BLOCKS),
                _load_every(logged + value_at, _BAND, BANDS), tl.load(logged + GATES + member),
                BANDS, BLOCKS,
            )  # fmt: skip

    await_inputs()  # The previous kernel only makes the records, so the replay runs beside it.
    record = records + (token * KEY_HEADS + key_head) * WORDS
    out += token * OUTPUTS
    token_at = lane, value_at, member
    coming: tl.tuple = ()
    for early in tl.static_range(AHEAD):
        its = record + tl.where(early < count, early * STRIDE, 0)
        coming += (_load_token(its, *token_at, BETAS, GATES, BLOCKS, BANDS),)
    for nth in tl.range(count, loop_unroll_factor=1 + AHEAD):
        if AHEAD:
            prefetch_run(
                record + tl.where(count - nth > _PREFETCHED, _PREFETCHED * STRIDE, 0), 4 * WORDS
            )
        its = record + tl.where(count - nth > AHEAD, AHEAD * STRIDE, 0)
        queue = coming + (_load_token(its, *token_at, BETAS, GATES, BLOCKS, BANDS),)  # noqa: RUF005
        own, coming = queue[0], queue[1:]
        key, query, values, decay, beta, overlap = own
        if matrices is not None:  # noqa: SIM102 (only this test is made at compile time)
            if start + nth == fold:
                _save(saved, bands, BANDS, KEY_DIM)
        if CORRECTS:
            deltas: tl.tuple = ()
            outputs: tl.tuple = ()
            for band in tl.static_range(BANDS):
                deltas += (beta * tl.fma(-decay, _product(bands[band], key, BLOCKS), values[band]),)
                recalled = decay * _product(bands[band], query, BLOCKS)
                outputs += (tl.fma(deltas[band], overlap, recalled),)
            for band in tl.static_range(BANDS):
                _store_by_row(out + row + band * _BAND, outputs[band])
            if count - nth <= RING:
                for band in tl.static_range(BANDS):
                    _store_by_row(record + value_at + band * _BAND, deltas[band])
            bands = _updated(bands, key, deltas, decay, BANDS, BLOCKS)
        else:
            bands = _updated(bands, key, values, decay, BANDS, BLOCKS)
            for band in tl.static_range(BANDS):
                _store_by_row(out + row + band * _BAND, _product(bands[band], query, BLOCKS))
        record, out = record + STRIDE, out + OUTPUTS


def choose_folds(runs: Tensor, positions: Tensor, is_live: Tensor, bases: Tensor | None) -> Tensor:
    """Returns each run's (start, base, live tokens, new base or -1), and moves `bases` on."""
    spans, stride = runs.new_empty(runs.shape), 0 if bases is None else bases.stride(0)
    grid = (triton.cdiv(len(runs), _WARP.value),)
    launch(
        _choose_folds, grid, runs, positions, is_live, bases, spans, len(runs), stride, num_warps=1
    )
    return spans


def recur(
    records: Tensor,
    out: Tensor,
    heads: RecurrentHeads,
    state: LayerState | None,
    *,
    runs: Tensor,
    spans: Tensor,
    some: range,
    is_long: bool,
    card: Card,
) -> None:
    """Fills the rows of `out` of some of the runs. Each takes its tokens one after another, so few
    runs are spread over more programs."""
    all_bands = len(some) * heads.value * heads.value_dim // _BAND.value
    fitting = (n for n in (5, 4, 2) if heads.value_dim % (n * _BAND.value) == 0)
    fitting = (n for n in fitting if n * heads.key_dim <= _MOST_KEYS)
    bands = next((n for n in fitting if all_bands >= 1.5 * n * card.processors), 1)
    # A long run waits mostly for L2. A second token ahead hides that, where registers are to spare.
    is_roomy = bands <= 2 and heads.key_dim <= 128 and all_bands <= 2 * bands * card.processors
    ahead = (2 if is_roomy else 1) if is_long else 0
    kept: tuple[object, ...] = None, None, 0, 0
    if state is not None:
        kept = state.matrices, state.log, state.log.stride(0), state.log.shape[1]
    launch(
        _recur, (all_bands // bands,), records, out, runs, spans, some.start, *kept, heads.key,
        heads.group, heads.key_dim, heads.value_dim, bands, ahead, isinstance(heads, DeltaHeads),
        num_warps=4, num_stages=1,
    )  # fmt: skip
