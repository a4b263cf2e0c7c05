"""What every kernel launch has in common."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from rollout.kernels import layout

# A kernel can read a global only if it is a constexpr.
PAGE = tl.constexpr(layout.PAGE)
CHUNK_PAGES = tl.constexpr(layout.CHUNK_PAGES)
UNIT_MASS = tl.constexpr(layout.UNIT_MASS)

_COMPILING = ContextVar("compiling", default=False)


@triton.jit
def await_inputs() -> None:
    """Waits until the previous kernel has finished. Every kernel calls it, most of them first.

    From Hopper on, kernels use programmatic dependent launch (PDL): each starts while the previous
    one still runs, which hides the launch latency.
    """
    if cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def release_next() -> None:
    """Lets the next kernel start (PDL), without waiting for the previous one."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def prefetch(at: tl.tensor, live: tl.tensor) -> None:
    """Prefetches these addresses into L2. It changes no value, so it may precede `await_inputs`."""
    if cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "{.reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0;}",
            "=r,l,r", [at, live.to(tl.int32)], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


@triton.jit
def prefetch_run(at: tl.tensor, BYTES: tl.constexpr) -> None:
    """The same for so many bytes from one address on. Both must be multiples of 16."""
    if cuda_capability_geq(9):
        tl.inline_asm_elementwise(
            "{.reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0;"
            "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;}",
            "=r,l,r", [at, tl.full((), BYTES, tl.int32)], tl.int32, is_pure=False, pack=1,
        )  # fmt: skip


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
    """Launches with multiply-add fusion off.

    The compiler would fuse differently in different kernels and tilings, and a fused operation
    rounds once where the plain pair rounds twice. Kernels write `tl.fma` where they mean it.
    """
    options |= {"enable_fp_fusion": False, "launch_pdl": cuda_capability_geq(9)}
    if _COMPILING.get():
        kernel.warmup(*arguments, grid=grid, **options)
    else:
        kernel[grid](*arguments, **options)


@contextmanager
def compile_only() -> Iterator[None]:
    """Inside, this thread's launches run nothing. Their kernels compile side by side instead."""
    device = torch.cuda.current_device()
    with (
        ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,)) as pool,
        triton.AsyncCompileMode(pool),
    ):
        before = _COMPILING.set(True)
        try:
            yield
        finally:
            _COMPILING.reset(before)
