"""Vectorised torch operations, arranged so that every reduction has a fixed shape."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rollout.kernels.chunked import ChunkedTree
from rollout.kernels.cpu import (
    activation,
    attention,
    batch,
    filters,
    latent,
    logits_processors,
    logprobs,
    lora,
    masks,
    matmul,
    moe,
    norm,
    recurrent,
    rope,
    sample,
    top_k,
    tree_attention,
)
from rollout.kernels.fp8 import Matrix, quantise_weight


@dataclass(frozen=True)
class CpuBackend:
    products: matmul.Matmul = field(default_factory=matmul.Matmul)

    compile_only = nullcontext[None]
    quantise_weight = staticmethod(quantise_weight)
    gate = staticmethod(activation.gate)
    gate_gradient = staticmethod(activation.gate_gradient)
    squared_relu = staticmethod(activation.squared_relu)
    soft_cap = staticmethod(activation.soft_cap)
    sigmoid_gate = staticmethod(activation.sigmoid_gate)
    add_rms_norm = staticmethod(norm.add_rms_norm)
    route = staticmethod(moe.route)
    # This and the next four are methods: they call the back end's GEMMs.
    clamped_moe = moe.clamped_moe
    moe = moe.moe
    head_linear = latent.head_linear
    absorb_and_store = latent.absorb_and_store
    plan_adapters = lora.plan_adapters
    rotate_and_store = staticmethod(rope.rotate_and_store)
    rotate_gradient = staticmethod(rope.rotate_gradient)
    workspace_words = staticmethod(attention.workspace_words)
    plan_attention = staticmethod(attention.plan_attention)
    plan_tree_attention = staticmethod(tree_attention.TreeAttention)
    plan_chunks = staticmethod(ChunkedTree)
    plan_recurrence = staticmethod(recurrent.plan_recurrence)
    cutoffs = staticmethod(filters.cutoffs)
    draw = staticmethod(sample.draw)
    process_logits = staticmethod(logits_processors.process_logits)
    kept_ids = staticmethod(masks.kept_ids)
    next_inputs = staticmethod(batch.next_inputs)
    record = staticmethod(batch.record)
    advance = staticmethod(batch.advance)
    entropy = staticmethod(logprobs.entropy)
    logprobs = staticmethod(logprobs.logprobs)
    likeliest = staticmethod(top_k.likeliest)

    def kv_dtype(self, dtype: torch.dtype, *, fp8: bool) -> torch.dtype:
        return torch.float32  # It holds keys and values however they were rounded.

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        return self.products.linear(x, weight, bias)

    def gated_linear(
        self, x: Tensor, weight: Matrix, bias: Tensor | None, gelu: bool = False
    ) -> Tensor:
        return self.products.gated_linear(x, weight, bias, gelu)

    def logits(
        self, x: Tensor, weight: Tensor, out: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        return self.products.logits(x, weight, out, bias)
