"""Triton kernels for NVIDIA GPUs."""

from functools import partial

from rollout.kernels.backend import Backend
from rollout.kernels.triton import activation, lora, norm, rope
from rollout.kernels.triton.attention import paged
from rollout.kernels.triton.gemm import matmul
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.launch import compile_only
from rollout.kernels.triton.moe import experts, routing
from rollout.kernels.triton.sampling import filters, logprobs, sample, top_k


def backend(card: Card | None = None) -> Backend:
    card = card or Card.current()
    products = matmul.Matmul(card)
    return Backend(
        fixed_kv_dtype=None,
        compile_only=compile_only,
        linear=products.linear,
        gated_linear=products.gated_linear,
        gate=activation.gate,
        gate_gradient=activation.gate_gradient,
        logits=products.logits,
        add_rms_norm=norm.add_rms_norm,
        route=routing.route,
        moe=partial(experts.moe, card),
        plan_adapters=lora.plan_adapters,
        rotate_and_store=rope.rotate_and_store,
        workspace_words=paged.workspace_words,
        plan_attention=partial(paged.plan_attention, card=card),
        cutoffs=filters.cutoffs,
        draw=sample.draw,
        advance=sample.advance,
        logprobs=logprobs.logprobs,
        entropy=logprobs.entropy,
        likeliest=top_k.likeliest,
    )
