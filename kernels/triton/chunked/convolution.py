"""The causal convolution over a prefix tree, and its gradients."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import Function

from rollout.kernels.cuda.copies import upload
from rollout.kernels.triton.launch import await_inputs, launch

_ROWS, _CHANNELS = tl.constexpr(32), tl.constexpr(128)
_SUMMED_ROWS = tl.constexpr(512)  # By one program, for the weights' gradient.


@triton.jit
def _gathered(
    x: tl.tensor, sources: tl.tensor, exists: tl.tensor, channel: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    source = tl.load(sources, exists, -1).to(tl.int64)
    live = (source >= 0) & (channel < WIDTH)
    return tl.load(x + source * STRIDE + channel, live, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def _convolve(
    x: tl.tensor, conv: tl.tensor, table: tl.tensor, out: tl.tensor, rows: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Each tap reads the row of `x` that the table names."""
    await_inputs()
    row = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    channel = tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)[None, :]
    total = tl.zeros((_ROWS, _CHANNELS), tl.float32)
    for tap in tl.static_range(TAPS):
        read = _gathered(x, table + row * TAPS + tap, row < rows, channel, STRIDE, WIDTH)
        weight = tl.load(conv + channel * TAPS + tap, channel < WIDTH).to(tl.float32)
        total = tl.fma(read, weight, total)
    tl.store(out + row * WIDTH + channel, total, (row < rows) & (channel < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def _tap_gradients(
    x: tl.tensor, of_out: tl.tensor, table: tl.tensor, sums: tl.tensor, rows: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, TAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A channel's taps run side by side, so that they share their reads in L2."""
    await_inputs()
    tap, part = tl.program_id(0) % TAPS, tl.program_id(1).to(tl.int64)
    channel = tl.program_id(0) // TAPS * _CHANNELS + tl.arange(0, _CHANNELS)[None, :]
    total = tl.zeros((_ROWS, _CHANNELS), tl.float32)
    for first in range(0, _SUMMED_ROWS, _ROWS):
        row = part * _SUMMED_ROWS + first + tl.arange(0, _ROWS)[:, None]
        read = _gathered(x, table + row * TAPS + tap, row < rows, channel, STRIDE, WIDTH)
        own = tl.load(of_out + row * WIDTH + channel, (row < rows) & (channel < WIDTH), 0.0)
        total = tl.fma(read, own.to(tl.float32), total)
    at = sums + (part * WIDTH + channel) * TAPS + tap
    tl.store(at, tl.sum(total, 0, keep_dims=True), channel < WIDTH)


class Taps(NamedTuple):
    """Which row reads which, through each tap. In the two tables, -1 is none."""

    read: Tensor  # [rows, taps]
    readers: Tensor  # [rows, taps]: one of the rows that read it.
    # A row just before a fork has other readers too: [(its place in `forks`, reader, tap), each].
    forks: Tensor
    other_readers: Tensor

    @classmethod
    def of(cls, parents: NDArray[np.int64], count: int, device: torch.device) -> Self:
        columns = [np.arange(len(parents))]
        while len(columns) < count:
            columns.insert(0, np.append(parents, -1)[columns[0]])
        read = np.stack(columns, 1)
        (reader, tap), readers = np.nonzero(read >= 0), np.full_like(read, -1)
        row = read[reader, tap]
        readers[row, tap] = reader
        is_other = readers[row, tap] != reader
        forks, place = np.unique(row[is_other], return_inverse=True)
        others = np.stack((place, reader[is_other], tap[is_other]))
        arrays = read.astype(np.int32), readers.astype(np.int32), forks, others
        return cls(*(upload(each, device) for each in arrays))


class Convolution(Function):
    @staticmethod
    def forward(ctx: Any, taps: Taps, inputs: Tensor, conv: Tensor) -> Tensor:
        ctx.taps = taps
        ctx.save_for_backward(inputs, conv)
        return _convolved(inputs, conv, taps.read)

    @staticmethod
    def backward(ctx: Any, of_out: Tensor) -> Any:
        (inputs, conv), of_out = ctx.saved_tensors, of_out.contiguous()
        read, readers, forks, (place, reader, tap) = ctx.taps
        of_inputs = _convolved(of_out, conv, readers)
        if len(forks):  # Unlike `index_add_`, this adds in a fixed order.
            terms = of_out[reader].float() * conv.T[tap]
            sums = of_inputs[forks].float().index_put_((place,), terms, accumulate=True)
            of_inputs[forks] = sums.to(of_inputs.dtype)
        if not ctx.needs_input_grad[2]:
            return None, of_inputs, None

        rows, (width, count) = len(inputs), conv.shape
        grid = count * triton.cdiv(width, _CHANNELS.value), triton.cdiv(rows, _SUMMED_ROWS.value)
        parts = conv.new_empty(grid[1], width, count, dtype=torch.float32)
        launch(
            _tap_gradients, grid, inputs, of_out, read, parts, rows, inputs.stride(0), width, count,
            num_warps=4,
        )  # fmt: skip
        return None, of_inputs, parts.sum(0)


def _convolved(x: Tensor, conv: Tensor, table: Tensor) -> Tensor:
    out, rows = x.new_empty(x.shape), len(x)
    grid = triton.cdiv(rows, _ROWS.value), triton.cdiv(len(conv), _CHANNELS.value)
    launch(_convolve, grid, x, conv, table, out, rows, x.stride(0), *conv.shape, num_warps=4)
    return out
