"""The gated delta rule over a prefix tree, a chunk of tokens at a time, and its gradients.

For one head and a chunk that starts from the matrix S [key dim, value dim], with a row for each
token, and with `between[i, j]` the decay from token j to a token i that is not before it:

    inverse = (1 + beta * between * (K @ K.T), below the diagonal) ** -1
    deltas = inverse @ (beta * (V - since_start * (K @ S)))
    out = since_start * (Q @ S) + (between * (Q @ K.T)) @ deltas
    next S = since_start[-1] * S + K.T @ (until_end * deltas)

Only S passes from chunk to chunk, and in the backward pass only its gradient. `reached` is the
logarithm of `since_start`.

No kernel transposes a product: on Hopper, Triton 3.4 to 3.7 can then compile wrong code.
"""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function

from rollout.kernels import chunked
from rollout.kernels.cuda.copies import upload
from rollout.kernels.layout import unroll
from rollout.kernels.tree import Segments, by_depth
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.launch import await_inputs, launch

_CHUNK = tl.constexpr(chunked.CHUNK)
_DOUBLINGS = tl.constexpr(chunked.CHUNK.bit_length() - 1)
_SEGMENT_WORDS = tl.constexpr(5)
_BAND = 64  # The most dimensions that a program takes.


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, like: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """In the dtype that `like` points to."""
    return tl.dot(left.to(like.dtype.element_ty), right.to(like.dtype.element_ty), acc)


@triton.jit
def _own_rows(
    chunks: tl.tensor, chunk: tl.tensor, head: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Offsets into [rows, HEADS] for a chunk's tokens and for its last, and which tokens exist.
    Those that do not have the last one's offset."""
    first, count = tl.load(chunks + 2 * chunk).to(tl.int64), tl.load(chunks + 2 * chunk + 1)
    nth = tl.arange(0, _CHUNK)
    at = (first + tl.minimum(nth, count - 1)) * HEADS + head
    return at, (first + count - 1) * HEADS + head, nth < count


@triton.jit
def _load(
    x: tl.tensor, at: tl.tensor, live: tl.tensor, column: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    return tl.load(x + at[:, None] * DIM + column[None, :], live[:, None], 0.0)


@triton.jit
def _store(
    x: tl.tensor, at: tl.tensor, live: tl.tensor, column: tl.tensor, DIM: tl.constexpr,
    values: tl.tensor,
) -> None:  # fmt: skip
    tl.store(x + at[:, None] * DIM + column[None, :], values, live[:, None])


@triton.jit
def _between(reached: tl.tensor, GAP: tl.constexpr, TRANSPOSED: tl.constexpr = False) -> tl.tensor:
    """It is 0 unless the later token is at least `GAP` after the earlier."""
    SIGN: tl.constexpr = -1 if TRANSPOSED else 1
    nth = tl.arange(0, _CHUNK)
    logs = SIGN * (reached[:, None] - reached[None, :])
    return tl.exp(tl.where(SIGN * (nth[:, None] - nth[None, :]) >= GAP, logs, float("-inf")))


@triton.jit
def _invert(
    keys: tl.tensor, log_decays: tl.tensor, betas: tl.tensor, reached: tl.tensor,
    inverses: tl.tensor, chunks: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """It inverts blocks along the diagonal, of twice the size each time."""
    await_inputs()
    at, _, live = _own_rows(chunks, tl.program_id(0), tl.program_id(1), HEADS)
    logs = tl.cumsum(tl.load(log_decays + at, live, 0.0))
    tl.store(reached + at, logs, live)
    k = _load(keys, at // GROUP, live, tl.arange(0, KEY_DIM), KEY_DIM)
    below = tl.dot(k, k.T) * _between(logs, 1) * tl.load(betas + at)[:, None]
    nth = tl.arange(0, _CHUNK)
    apart = nth[:, None] ^ nth[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -below, 0.0))
    for doubling in range(1, _DOUBLINGS):
        corners = tl.where(apart >> doubling == 1, below, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    _store(inverses, at, live, nth, _CHUNK, inverse)


@triton.jit(do_not_specialize=["first_segment"])
def _scan(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, betas: tl.tensor, reached: tl.tensor,
    inverses: tl.tensor, starts: tl.tensor, deltas: tl.tensor, out: tl.tensor, ends: tl.tensor,
    chunks: tl.tensor, segments: tl.tensor, first_segment: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BAND: tl.constexpr,
) -> None:  # fmt: skip
    """Takes a band of S through one segment. Keeps it at each chunk's start, and at the end."""
    await_inputs()
    SIZE: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    segment, head = (first_segment + tl.program_id(0)).to(tl.int64), tl.program_id(1)
    key, value = tl.arange(0, KEY_DIM), tl.program_id(2) * BAND + tl.arange(0, BAND)
    within = (head * KEY_DIM + key[:, None]) * VALUE_DIM + value[None, :]
    own = segments + segment * _SEGMENT_WORDS
    parent = tl.load(own + 2).to(tl.int64)
    state = tl.load(ends + parent * SIZE + within, parent >= 0, 0.0)
    for chunk in range(tl.load(own), tl.load(own + 1)):
        at, last, live = _own_rows(chunks, chunk, head, HEADS)
        q = _load(queries, at // GROUP, live, key, KEY_DIM)
        k = _load(keys, at // GROUP, live, key, KEY_DIM)
        logs, at_end = tl.load(reached + at), tl.load(reached + last)
        tl.store(starts + tl.cast(chunk, tl.int64) * SIZE + within, state)

        since_start = tl.exp(logs)[:, None]
        errors = _load(values, at, live, value, VALUE_DIM) - since_start * _dot(k, state, keys)
        inverse = _load(inverses, at, live, tl.arange(0, _CHUNK), _CHUNK)
        delta = _dot(inverse, tl.load(betas + at)[:, None] * errors, keys)
        _store(deltas, at, live, value, VALUE_DIM, delta)
        recalled = since_start * _dot(q, state, keys)
        scores = tl.dot(q, k.T) * _between(logs, 0)
        _store(out, at, live, value, VALUE_DIM, _dot(scores, delta, keys, recalled))
        state = _dot(k.T, tl.exp(at_end - logs)[:, None] * delta, keys, tl.exp(at_end) * state)
    tl.store(ends + segment * SIZE + within, state)


@triton.jit(do_not_specialize=["first_segment"])
def _scan_back(
    queries: tl.tensor, keys: tl.tensor, of_out: tl.tensor, betas: tl.tensor, reached: tl.tensor,
    inverses: tl.tensor, of_ends: tl.tensor, of_errors: tl.tensor, of_starts: tl.tensor,
    chunks: tl.tensor, segments: tl.tensor, first_segment: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BAND: tl.constexpr,
) -> None:  # fmt: skip
    """Takes the gradient of S back through one segment, from the sum of its children's. Keeps it
    at each chunk's end, and at the start. `of_errors` is the gradient of what `inverse` takes."""
    await_inputs()
    SIZE: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    segment, head = (first_segment + tl.program_id(0)).to(tl.int64), tl.program_id(1)
    key, value = tl.arange(0, KEY_DIM), tl.program_id(2) * BAND + tl.arange(0, BAND)
    within = (head * KEY_DIM + key[:, None]) * VALUE_DIM + value[None, :]
    own = segments + segment * _SEGMENT_WORDS
    of_state = tl.zeros((KEY_DIM, BAND), tl.float32)
    for child in range(tl.load(own + 3), tl.load(own + 4)):
        of_state += tl.load(of_starts + tl.cast(child, tl.int64) * SIZE + within)
    stop = tl.load(own + 1)
    for back in range(stop - tl.load(own)):
        chunk = stop - 1 - back
        at, last, live = _own_rows(chunks, chunk, head, HEADS)
        q = _load(queries, at // GROUP, live, key, KEY_DIM)
        k = _load(keys, at // GROUP, live, key, KEY_DIM)
        logs, at_end = tl.load(reached + at), tl.load(reached + last)
        tl.store(of_ends + chunk.to(tl.int64) * SIZE + within, of_state)

        of_own = _load(of_out, at, live, value, VALUE_DIM)
        of_delta = tl.exp(at_end - logs)[:, None] * _dot(k, of_state, keys)
        of_delta = _dot(tl.dot(k, q.T) * _between(logs, 0, True), of_own, keys, of_delta)
        of_error = _dot(_load(inverses, at, live, tl.arange(0, _CHUNK), _CHUNK).T, of_delta, keys)
        _store(of_errors, at, live, value, VALUE_DIM, of_error)
        since_start = tl.exp(logs)[:, None]
        of_state = _dot(q.T, since_start * of_own, keys, tl.exp(at_end) * of_state)
        of_state = _dot(k.T, -tl.load(betas + at)[:, None] * since_start * of_error, keys, of_state)
    tl.store(of_starts + segment * SIZE + within, of_state)


@triton.jit
def _chunk_gradients(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, betas: tl.tensor, reached: tl.tensor,
    starts: tl.tensor, deltas: tl.tensor, of_out: tl.tensor, of_ends: tl.tensor,
    of_errors: tl.tensor, of_queries: tl.tensor, of_keys: tl.tensor, of_values: tl.tensor,
    of_log_decays: tl.tensor, of_betas: tl.tensor, chunks: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BAND: tl.constexpr,
) -> None:  # fmt: skip
    """For a band of key dimensions, which has its own share of the decays' and betas' gradients.

    A key has two roles: it reads S, as a query does, and it writes to it.
    """
    await_inputs()
    BANDS: tl.constexpr = KEY_DIM // BAND
    chunk, band, head = tl.program_id(0) // BANDS, tl.program_id(0) % BANDS, tl.program_id(1)
    key, value = band * BAND + tl.arange(0, BAND), tl.arange(0, VALUE_DIM)
    at, last, live = _own_rows(chunks, chunk, head, HEADS)
    logs, at_end, beta = tl.load(reached + at), tl.load(reached + last), tl.load(betas + at)
    matrix = (chunk.to(tl.int64) * HEADS + head) * KEY_DIM + key
    whole = tl.full((BAND,), True, tl.int1)
    start = _load(starts, matrix, whole, value, VALUE_DIM)
    k = _load(keys, at // GROUP, live, key, KEY_DIM)
    delta = _load(deltas, at, live, value, VALUE_DIM)

    of_end = _load(of_ends, matrix, whole, value, VALUE_DIM)
    of_writer = tl.exp(at_end - logs)[:, None] * tl.dot(delta, of_end.T)
    of_at_end = tl.exp(at_end) * tl.sum(start.to(tl.float32) * of_end) + tl.sum(of_writer * k)

    q = _load(queries, at // GROUP, live, key, KEY_DIM)
    of_own = _load(of_out, at, live, value, VALUE_DIM)
    of_query = tl.exp(logs)[:, None] * tl.dot(of_own, start.T)
    of_query = _dot(tl.dot(of_own, delta.T) * _between(logs, 0), k, keys, of_query)
    _store(of_queries, at, live, key, KEY_DIM, of_query)
    of_logs = tl.sum(of_query * q, 1)
    of_writer = _dot(tl.dot(delta, of_own.T) * _between(logs, 0, True), q, keys, of_writer)

    of_error = _load(of_errors, at, live, value, VALUE_DIM)
    of_below = tl.dot(delta, of_error.T) * _between(logs, 1, True) * -beta[None, :]
    of_writer = _dot(of_below, k, keys, of_writer)
    of_reader = tl.exp(logs)[:, None] * tl.dot(of_error, start.T)
    of_reader = -_dot(tl.dot(of_error, delta.T) * _between(logs, 1), k, keys, of_reader)
    _store(of_keys, at, live, key, KEY_DIM, beta[:, None] * of_reader + of_writer)
    of_beta = tl.sum(of_reader * k, 1)
    of_logs += beta * of_beta - tl.sum(of_writer * k, 1)
    if band == 0:
        _store(of_values, at, live, value, VALUE_DIM, beta[:, None] * of_error)
        of_beta += tl.sum(of_error.to(tl.float32) * _load(values, at, live, value, VALUE_DIM), 1)
    tl.store(of_betas + at * BANDS + band, of_beta, live)
    from_here_on = tl.sum(of_logs) - tl.cumsum(of_logs) + of_logs
    tl.store(of_log_decays + at * BANDS + band, from_here_on + of_at_end, live)


class Chunks(NamedTuple):
    """Segments are in order of depth, so a segment's children are side by side."""

    chunks: Tensor  # [chunks, (first row, rows)]
    segments: Tensor  # [segments, (first chunk, stop, parent or -1, first child, stop)]
    levels: list[range]  # The segments of each depth.
    stages: int  # How many chunks a scan holds in shared memory.

    @classmethod
    def of(cls, segments: Segments, device: torch.device, card: Card) -> Self:
        levels = by_depth(segments.parents)
        order = np.concatenate(levels)
        firsts, lengths, parents = (each[order] for each in segments)
        parents = np.where(parents < 0, -1, np.argsort(order)[parents])
        counts = -(-lengths // chunked.CHUNK)
        (owner, nth), stops = unroll(counts), np.cumsum(counts)
        before = nth * chunked.CHUNK
        chunks = firsts[owner] + before, np.minimum(lengths[owner] - before, chunked.CHUNK)
        children = np.searchsorted(parents, np.arange(len(order) + 1))
        by_segment = stops - counts, stops, parents, children[:-1], children[1:]
        tables = (upload(np.stack(x, 1, dtype=np.int32), device) for x in (chunks, by_segment))
        ends = np.cumsum([len(each) for each in levels]).tolist()
        ranges = list(map(range, [0, *ends], ends))
        return cls(next(tables), next(tables), ranges, 1 if card.is_small else 2)


class DeltaRule(Function):
    @staticmethod
    def forward(ctx: Any, plan: Chunks, *operands: Tensor) -> Tensor:
        queries, keys, values, log_decays, betas = operands
        (rows, heads, value_dim), (_, key_heads, key_dim) = values.shape, keys.shape
        ctx.plan, ctx.shape = plan, (heads, heads // key_heads, key_dim, value_dim)
        reached, inverses = torch.empty_like(betas), keys.new_empty(rows, heads, chunked.CHUNK)
        launch(
            _invert, (len(plan.chunks), heads), keys, log_decays, betas, reached, inverses,
            plan.chunks, *ctx.shape[:3], num_warps=4,
        )  # fmt: skip
        starts = keys.new_empty(len(plan.chunks), heads, key_dim, value_dim)
        deltas, out = torch.empty_like(values), torch.empty_like(values)
        shared = queries, keys, values, betas, reached
        _by_level(_scan, plan, plan.levels, ctx.shape, *shared, inverses, starts, deltas, out)
        ctx.save_for_backward(*shared, inverses, starts, deltas)
        return out

    @staticmethod
    def backward(ctx: Any, of_out: Tensor) -> Any:
        queries, keys, values, betas, reached, inverses, starts, deltas = ctx.saved_tensors
        plan, (heads, group, key_dim, _), of_out = ctx.plan, ctx.shape, of_out.contiguous()
        of_ends, of_errors, of_values = map(torch.empty_like, (starts, values, values))
        _by_level(
            _scan_back, plan, plan.levels[::-1], ctx.shape,
            queries, keys, of_out, betas, reached, inverses, of_ends, of_errors,
        )  # fmt: skip
        bands = triton.cdiv(key_dim, _BAND)
        by_head = [keys.new_empty(*keys.shape[:2], group, key_dim) for _ in range(2)]
        by_band = [betas.new_empty(*betas.shape, bands) for _ in range(2)]
        launch(
            _chunk_gradients, (len(plan.chunks) * bands, heads), queries, keys, values, betas,
            reached, starts, deltas, of_out, of_ends, of_errors, *by_head, of_values, *by_band,
            plan.chunks, *ctx.shape, key_dim // bands, num_warps=4,
        )  # fmt: skip
        summed = (each.sum(2) if group > 1 else each.squeeze(2) for each in by_head)
        return None, *summed, of_values, *(each.sum(2) for each in by_band)


def _by_level(
    scan: Any, plan: Chunks, levels: list[range], shape: tuple[int, ...], *tensors: Tensor
) -> None:
    heads, _, key_dim, value_dim = shape
    band = min(value_dim, _BAND)
    passed = tensors[0].new_empty(
        len(plan.segments), heads, key_dim, value_dim, dtype=torch.float32
    )
    for level in levels:
        launch(
            scan, (len(level), heads, value_dim // band), *tensors, passed,
            plan.chunks, plan.segments, level.start, *shape, band,
            num_warps=4, num_stages=plan.stages,
        )  # fmt: skip
