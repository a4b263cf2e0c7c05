"""Dequantises a tile of FP8 KV to the model's dtype, which is exact."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from rollout.kernels.triton.launch import PAGE

_TO_HALVES = """
    .reg .b16 a<2>, h<4>; .reg .b32 p<2>, f<4>; mov.b32 {a0, a1}, $2;
    cvt.rn.f16x2.e4m3x2 p0, a0; cvt.rn.f16x2.e4m3x2 p1, a1;
"""
_TO_FLOAT16 = tl.constexpr("{" + _TO_HALVES + "mov.b32 $0, p0; mov.b32 $1, p1; }")
# By way of float32's upper bytes, as the direct conversion is too slow to keep up with memory.
_TO_BFLOAT16 = tl.constexpr(
    "{" + _TO_HALVES + """
    mov.b32 {h0, h1}, p0; cvt.f32.f16 f0, h0; cvt.f32.f16 f1, h1; prmt.b32 $0, f0, f1, 0x7632;
    mov.b32 {h2, h3}, p1; cvt.f32.f16 f2, h2; cvt.f32.f16 f3, h3; prmt.b32 $1, f2, f3, 0x7632;
    }"""
)  # fmt: skip


@triton.jit
def _tile_scales(scales: tl.tensor, written: tl.tensor) -> tl.tensor:
    """16-bit scales are read in pairs, as Triton pipelines no load of under 32 bits."""
    DTYPE: tl.constexpr = scales.dtype.element_ty
    offset = tl.arange(0, PAGE)
    if tl.float32 == DTYPE:
        own = tl.load(scales + offset)
    else:
        pairs = tl.load(scales.to(tl.pointer_type(tl.int32)) + offset // 2)
        own = (pairs >> offset % 2 * 16).to(tl.int16).to(DTYPE, bitcast=True)
    return tl.where(offset < written, own, 0.0)


@triton.jit
def from_fp8(
    block: tl.tensor, scales: tl.tensor, tile: tl.tensor, written: tl.tensor, PART: tl.constexpr
) -> tl.tensor:
    """A tile of keys (PART 0) or values (1) in the model's dtype."""
    if scales is not None:
        scale = _tile_scales(scales + (tile.to(tl.int64) * 2 + PART) * PAGE, written)
        if scale.dtype == tl.float32 or not cuda_capability_geq(8, 9):
            block = block.to(scale.dtype)
        else:
            # Marked impure, or Triton would move it into the dot and reorder the dot's sum.
            block = tl.inline_asm_elementwise(
                _TO_FLOAT16 if scale.dtype == tl.float16 else _TO_BFLOAT16, "=r,=r,r",
                [block.to(tl.int8, bitcast=True)], scale.dtype, is_pure=False, pack=4,
            )  # fmt: skip
        block *= scale[:, None]
    return block
