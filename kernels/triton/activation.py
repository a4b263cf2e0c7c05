"""The gated activation, which runs in the matmul's epilogue."""

import triton
import triton.language as tl


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    gate = gate.to(tl.float32)
    return gate / (tl.exp(-gate) + 1) * up.to(tl.float32)
