"""The table of operations that a back end supplies.

One rule binds them all: the bits of an output row depend on that row's inputs alone, never on
the number of rows, their order or their neighbours. `kernels/cpu` documents each operation, and
`kernels/triton` has the same file names and signatures.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.kernels.layout import Adapt, Attend, Gather, HeadNorm, Heads, LayerCache, Spans


@dataclass(frozen=True)
class Backend:
    fixed_kv_dtype: torch.dtype | None  # Holds the KV pool's values, however they were rounded.
    compile_only: Callable[[], AbstractContextManager[None]] | None
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    gated_linear: Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]
    gate: Callable[[Tensor, bool], Tensor]
    gate_gradient: Callable[[Tensor, Tensor, bool], Tensor]
    logits: Callable[[Tensor, Tensor], Tensor]
    add_rms_norm: Callable[[Tensor, Tensor | None, Tensor, float, float], tuple[Tensor, Tensor]]
    route: Callable[[Tensor, int, bool, Tensor | None], tuple[Tensor, Tensor]]
    moe: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Gather | None], Tensor]
    plan_adapters: Callable[[Tensor, int], Adapt]
    rotate_and_store: Callable[
        [Tensor, Tensor, Tensor, Tensor, LayerCache, HeadNorm | None], Tensor
    ]
    workspace_words: Callable[[Heads, int, int], int]
    plan_attention: Callable[[Spans, Heads, Tensor, int], Attend]
    cutoffs: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    draw: Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]
    advance: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    logprobs: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
    entropy: Callable[[Tensor, Tensor], Tensor]
    likeliest: Callable[[Tensor, int], Tensor]

    def kv_dtype(self, dtype: torch.dtype, *, fp8: bool) -> torch.dtype:
        return self.fixed_kv_dtype or (torch.float8_e4m3fn if fp8 else dtype)


def backend_for(device: torch.device) -> Backend:
    """Triton is imported only here, so that a CPU machine does not need it."""
    if device.type == "cuda":
        from rollout.kernels import triton

        return triton.backend()
    from rollout.kernels import cpu

    return cpu.backend()
