"""What every kernel launch has in common."""

from typing import Any

import triton.language as tl

from rollout.kernels import layout

# A kernel can read a global only if it is a constexpr.
PAGE = tl.constexpr(layout.PAGE)
CHUNK_PAGES = tl.constexpr(layout.CHUNK_PAGES)
UNIT_MASS = tl.constexpr(layout.UNIT_MASS)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
    """Launches with multiply-add fusion off.

    The compiler would fuse differently in different kernels and tilings, and a fused operation
    rounds once where the plain pair rounds twice. Kernels write `tl.fma` where they mean it.
    """
    kernel[grid](*arguments, enable_fp_fusion=False, **options)
