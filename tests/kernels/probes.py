"""Kernels that expose a device function to the tests."""

import triton
import triton.language as tl

from rollout.kernels.triton.sampling.sample import gumbel


@triton.jit
def gumbel_of(bits, out):
    at = tl.arange(0, 8)
    tl.store(out + at, gumbel(tl.load(bits + at).to(tl.uint32, bitcast=True)))
