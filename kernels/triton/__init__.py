"""Triton kernels for NVIDIA GPUs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from rollout.kernels.backend import Backend
from rollout.kernels.fp8 import Matrix
from rollout.kernels.layout import Activation, Attend, ClampedWeights, Gather, Heads, Spans
from rollout.kernels.recurrent import Recur, Runs
from rollout.kernels.tree import AttendTree, PrefixTree
from rollout.kernels.triton import activation, batch, latent, launch, lora, norm, rope
from rollout.kernels.triton.attention import paged
from rollout.kernels.triton.attention.tree import TreeAttention
from rollout.kernels.triton.chunked import TritonChunkedTree
from rollout.kernels.triton.gemm.fp8_matmul import fp8_matmul
from rollout.kernels.triton.gemm.matmul import Matmul
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.moe import routing
from rollout.kernels.triton.moe.experts import clamped_moe, fused_moe
from rollout.kernels.triton.quantise import quantise_weight, quantised
from rollout.kernels.triton.recurrent.plan import plan_recurrence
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
    linear: Callable[[Tensor, Matrix, Tensor | None], Tensor]
    gated_linear: Callable[[Tensor, Matrix, Tensor | None, bool], Tensor]
    workspace_words: Callable[[Heads, int, int, int, int], int]
    plan_attention: Callable[[Spans, Heads, Tensor, int], Attend]
    feeds_fp8: bool  # Whether a kernel whose output goes to a GEMM also quantises it.

    compile_only = staticmethod(launch.compile_only)
    quantise_weight = staticmethod(quantise_weight)
    gate = staticmethod(activation.gate)
    soft_cap = staticmethod(activation.soft_cap)
    gate_gradient = staticmethod(activation.gate_gradient)
    route = staticmethod(routing.route)
    plan_adapters = staticmethod(lora.plan_adapters)
    rotate_and_store = staticmethod(rope.rotate_and_store)
    rotate_gradient = staticmethod(rope.rotate_gradient)
    head_linear = staticmethod(latent.head_linear)
    absorb_and_store = staticmethod(latent.absorb_and_store)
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

    def logits(
        self, x: Tensor, weight: Tensor, out: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        return self.products.logits(x, weight, out, bias)

    def squared_relu(self, x: Tensor) -> Tensor:
        return activation.squared_relu(x, feeds_fp8=self.feeds_fp8)

    def sigmoid_gate(self, x: Tensor, gates: Tensor, added: Tensor | None = None) -> Tensor:
        return activation.sigmoid_gate(x, gates, added, feeds_fp8=self.feeds_fp8)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, offset: float = 0.0
    ) -> tuple[Tensor, Tensor]:
        return norm.add_rms_norm(x, residual, weight, eps, offset, feeds_fp8=self.feeds_fp8)

    def plan_tree_attention(
        self, tree: PrefixTree, heads: Heads, device: torch.device
    ) -> AttendTree:
        return TreeAttention(tree, heads, device, self.products.card)

    def plan_chunks(self, tree: PrefixTree, device: torch.device) -> TritonChunkedTree:
        return TritonChunkedTree(tree, device, self.products.card)

    def plan_recurrence(
        self, runs: Runs, positions: Tensor, is_live: Tensor, bases: Tensor | None
    ) -> Recur:
        return plan_recurrence(runs, positions, is_live, bases, self.products.card)

    def moe(
        self,
        x: Tensor,
        experts: Tensor,
        routing_weights: Tensor,
        gate_up: Matrix,
        down: Matrix,
        gather: Gather | None = None,
        activation: Activation = "swiglu",
    ) -> Tensor:
        return fused_moe(
            self.products.card, x, experts, routing_weights, gate_up, down, gather, activation
        )

    def clamped_moe(
        self,
        x: Tensor,
        experts: Tensor,
        routing_weights: Tensor,
        weights: ClampedWeights,
        gather: Gather | None = None,
    ) -> Tensor:
        return clamped_moe(self.products.card, x, experts, routing_weights, weights, gather)


def backend(card: Card | None = None, *, fp8_weights: bool = False) -> Backend:
    products = Matmul(card or Card.current())

    def linear(x: Tensor, weight: Matrix, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor):
            return products.linear(x, weight, bias)
        return fp8_matmul(products.card, quantised(x), weight, bias, x.dtype)

    def gated_linear(x: Tensor, weight: Matrix, bias: Tensor | None, gelu: bool = False) -> Tensor:
        if isinstance(weight, Tensor):
            return products.gated_linear(x, weight, bias, gelu)
        return activation.gate_for_fp8(linear(x, weight, bias), gelu)

    plan = partial(paged.plan_attention, card=products.card, feeds_fp8=fp8_weights)
    return TritonBackend(products, linear, gated_linear, paged.workspace_words, plan, fp8_weights)
