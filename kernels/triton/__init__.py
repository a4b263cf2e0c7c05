"""Triton kernels for NVIDIA GPUs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rollout.kernels.backend import Backend
from rollout.kernels.layout import Attend, Gather, Heads, Spans
from rollout.kernels.recurrent import Recur, Runs
from rollout.kernels.tree import AttendTree, PrefixTree
from rollout.kernels.triton import activation, batch, launch, lora, norm, rope
from rollout.kernels.triton.attention import paged
from rollout.kernels.triton.attention.tree import TreeAttention
from rollout.kernels.triton.gemm.matmul import Matmul
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.moe import routing
from rollout.kernels.triton.moe.experts import fused_moe
from rollout.kernels.triton.recurrent import delta_net
from rollout.kernels.triton.sampling import (
    filters,
    logits_processors,
    logprobs,
    masks,
    sample,
    top_k,
)


@dataclass(frozen=True)
class TritonBackend:
    products: Matmul
    # cuBLAS may stand in for the first two of these, and FlashInfer for the others.
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    gated_linear: Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]
    workspace_words: Callable[[Heads, int, int, int, int], int]
    plan_attention: Callable[[Spans, Heads, Tensor, int], Attend]

    compile_only = staticmethod(launch.compile_only)
    gate = staticmethod(activation.gate)
    gate_gradient = staticmethod(activation.gate_gradient)
    sigmoid_gate = staticmethod(activation.sigmoid_gate)
    add_rms_norm = staticmethod(norm.add_rms_norm)
    route = staticmethod(routing.route)
    plan_adapters = staticmethod(lora.plan_adapters)
    rotate_and_store = staticmethod(rope.rotate_and_store)
    rotate_gradient = staticmethod(rope.rotate_gradient)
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
        return torch.float8_e4m3fn if fp8 else dtype

    def logits(self, x: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
        return self.products.logits(x, weight, out)

    def plan_tree_attention(
        self, tree: PrefixTree, heads: Heads, device: torch.device
    ) -> AttendTree:
        return TreeAttention(tree, heads, device, self.products.card)

    def plan_recurrence(
        self, runs: Runs, positions: Tensor, is_live: Tensor, bases: Tensor | None
    ) -> Recur:
        return delta_net.plan_recurrence(runs, positions, is_live, bases, self.products.card)

    def moe(
        self,
        x: Tensor,
        experts: Tensor,
        routing_weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        gather: Gather | None = None,
    ) -> Tensor:
        return fused_moe(self.products.card, x, experts, routing_weights, gate_up, down, gather)


def backend(card: Card | None = None) -> Backend:
    products = Matmul(card or Card.current())
    plan = partial(paged.plan_attention, card=products.card)
    return TritonBackend(
        products, products.linear, products.gated_linear, paged.workspace_words, plan
    )
