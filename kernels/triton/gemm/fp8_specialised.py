"""The FP8 GEMM for many rows on Hopper, with the arithmetic and the bits of `fp8_matmul.py`.

There all of a program's warps scale a block's sums at once, while the tensor cores idle. Here the
warps are specialised: one loads tiles into a ring of stages, and two warpgroups each multiply 64 of
the rows, so that one scales while the other multiplies. Only Gluon can say that.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from rollout.kernels.fp8 import Fp8Rows, Fp8Weight
from rollout.kernels.triton.gemm.matmul import tile_origin
from rollout.kernels.triton.gemm.tiling import Card, Tiling
from rollout.kernels.triton.launch import await_inputs, launch
from rollout.kernels.triton.quantise import BLOCK

_GROUP_ROWS = gl.constexpr(64)
_BAND = gl.constexpr(16)  # Of `tile_origin`.
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK.value, 32]))
_STORED = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))


@gluon.jit
def _load(
    x: tma.tensor_descriptor, weight: tma.tensor_descriptor, ring: gl.tuple, sizes: gl.tuple
) -> None:
    """A stage has two barriers: it is `loaded`, and both warpgroups have `used` it."""
    lefts, rights, loaded, used = ring
    rows, columns, blocks, tiles = sizes
    STAGES: gl.constexpr = lefts.shape[0]
    ROWS: gl.constexpr = lefts.shape[1]
    COLUMNS: gl.constexpr = rights.shape[1]
    step = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        first_row, first_column = tile_origin(tile, rows, columns, ROWS, COLUMNS, _BAND)
        for block in range(blocks):
            stage = step % STAGES
            mbarrier.wait(used.index(stage), step // STAGES % 2 ^ 1)
            done = loaded.index(stage)
            mbarrier.expect(done, (ROWS + COLUMNS) * BLOCK)
            tma.async_copy_global_to_shared(x, [first_row, block * BLOCK], done, lefts.index(stage))
            tma.async_copy_global_to_shared(
                weight, [first_column, block * BLOCK], done, rights.index(stage)
            )
            step += 1


@gluon.jit
def _scales(by_row: gl.tensor, by_part: gl.tuple, block: gl.tensor, blocks: gl.tensor) -> gl.tuple:
    """Of the rows, and of each part's even and odd columns."""
    pairs: gl.tuple = ()
    for part in gl.static_range(len(by_part)):
        pairs += ((gl.load(by_part[part] + block), gl.load(by_part[part] + blocks + block)),)
    return gl.load(by_row + block), pairs


@gluon.jit
def _turn(ACTION: gl.constexpr, GROUP: gl.constexpr) -> None:
    """Waits for a warpgroup's turn at the tensor cores, or grants it. Without turns both would
    multiply at once, and then both scale. Triton's own named barriers have the lowest numbers."""
    code: gl.constexpr = f"bar.{ACTION} {14 + GROUP}, 256; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(code, "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _multiply(operands: gl.tuple, ring: gl.tuple, sizes: gl.tuple, GROUP: gl.constexpr) -> None:
    """A tile's columns are in parts of one block, which share one accumulator."""
    x_scales, weight_scales, bias, out = operands
    lefts, rights, loaded, used = ring
    rows, columns, blocks, tiles = sizes
    STAGES: gl.constexpr = lefts.shape[0]
    ROWS: gl.constexpr = lefts.shape[1]
    COLUMNS: gl.constexpr = rights.shape[1]
    PARTS: gl.constexpr = COLUMNS // BLOCK
    row = GROUP * _GROUP_ROWS + gl.arange(0, _GROUP_ROWS, gl.SliceLayout(1, _SUMS))
    is_even = gl.arange(0, BLOCK, gl.SliceLayout(0, _SUMS)) % 2 == 0
    zeros, step = gl.zeros((_GROUP_ROWS, BLOCK), gl.float32, _SUMS), 0
    if GROUP == 1:
        _turn("arrive", 0)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        first_row, first_column = tile_origin(tile, rows, columns, ROWS, COLUMNS, _BAND)
        by_row = x_scales + gl.minimum(first_row + row, rows - 1) * blocks
        by_part: gl.tuple = ()
        for part in gl.static_range(PARTS):
            column = gl.minimum(first_column + part * BLOCK, columns - 2)
            by_part += (weight_scales + column * blocks,)
        totals, ahead = (zeros,) * PARTS, _scales(by_row, by_part, 0, blocks)
        for block in range(blocks):
            row_scales, pairs = ahead
            ahead = _scales(by_row, by_part, gl.minimum(block + 1, blocks - 1), blocks)
            stage = step % STAGES
            mbarrier.wait(loaded.index(stage), step // STAGES % 2)
            left = lefts.index(stage).slice(GROUP * _GROUP_ROWS, _GROUP_ROWS)
            added: gl.tuple = ()
            for part in gl.static_range(PARTS):
                right = rights.index(stage).slice(part * BLOCK, BLOCK).permute((1, 0))
                _turn("sync", GROUP)
                sums = warpgroup_mma(left, right, zeros, use_acc=False, is_async=True)
                _turn("arrive", 1 - GROUP)
                sums = warpgroup_mma_wait(0, deps=(sums,))
                if part == PARTS - 1:
                    mbarrier.arrive(used.index(stage))
                by_column = gl.where(is_even, pairs[part][0], pairs[part][1])
                added += (gl.fma(sums, row_scales[:, None] * by_column[None, :], totals[part]),)
            totals, step = added, step + 1
        first_row += GROUP * _GROUP_ROWS
        for part in gl.static_range(PARTS):
            _store(totals[part], bias, out, first_row, first_column + part * BLOCK, rows, columns)
    if GROUP == 0:
        _turn("sync", 0)


@gluon.jit
def _store(
    total: gl.tensor, bias: gl.tensor, out: gl.tensor, first_row: gl.tensor,
    first_column: gl.tensor, rows: gl.tensor, columns: gl.tensor,
) -> None:  # fmt: skip
    if bias is not None:
        own = first_column + gl.arange(0, BLOCK, gl.SliceLayout(0, _SUMS))
        total += gl.load(bias + own, own < columns, 0.0).to(gl.float32)[None, :]
    row = first_row + gl.arange(0, _GROUP_ROWS, gl.SliceLayout(1, _STORED))[:, None]
    column = first_column + gl.arange(0, BLOCK, gl.SliceLayout(0, _STORED))[None, :]
    result = gl.convert_layout(total.to(out.dtype.element_ty), _STORED)
    gl.store(out + row.to(gl.int64) * columns + column, result, (row < rows) & (column < columns))


@gluon.jit(do_not_specialize=["rows"])
def _specialised_fp8_matmul(
    x: tma.tensor_descriptor, x_scales: gl.tensor, weight: tma.tensor_descriptor,
    weight_scales: gl.tensor, bias: gl.tensor, out: gl.tensor, rows: gl.tensor, columns: gl.tensor,
    BLOCKS: gl.constexpr, STAGES: gl.constexpr,
) -> None:  # fmt: skip
    lefts = gl.allocate_shared_memory(x.dtype, [STAGES, x.block_shape[0], BLOCK], x.layout)
    rights = gl.allocate_shared_memory(x.dtype, [STAGES, weight.block_shape[0], BLOCK], x.layout)
    loaded = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    used = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(loaded.index(stage), 1)
        mbarrier.init(used.index(stage), 2)
    await_inputs()
    operands, ring = (x_scales, weight_scales, bias, out), (lefts, rights, loaded, used)
    tiles = gl.cdiv(rows, x.block_shape[0]) * gl.cdiv(columns, weight.block_shape[0])
    sizes = rows, columns, BLOCKS, tiles
    gl.warp_specialize(
        [
            (_multiply, (operands, ring, sizes, 0)),
            (_multiply, (operands, ring, sizes, 1)),
            (_load, (x, weight, ring, sizes)),
        ],
        [4, 1],  # The warps of all but the first, and their threads' registers.
        [232, 40],
    )


def specialised_fp8_matmul(
    card: Card, tiling: Tiling, x: Fp8Rows, weight: Fp8Weight, bias: Tensor | None, out: Tensor
) -> None:
    """The weight's band must be a whole block."""
    layout, (rows, columns) = gl.NVMMASharedLayout(BLOCK.value, 8), out.shape
    launch(
        _specialised_fp8_matmul, (min(tiling.tiles(rows, columns), card.processors),),
        TensorDescriptor.from_tensor(x.codes, [tiling.rows, BLOCK.value], layout), x.scales,
        TensorDescriptor.from_tensor(weight.codes, [tiling.columns, BLOCK.value], layout),
        weight.scales, bias, out, rows, columns, x.scales.shape[1], tiling.stages,
        num_warps=4, maxnreg=168,
    )  # fmt: skip
