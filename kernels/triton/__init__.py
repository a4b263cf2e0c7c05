"""Triton kernels for NVIDIA GPUs."""

from functools import partial

from rollout.kernels.backend import Backend
from rollout.kernels.triton import (
    activation,
    adapters,
    attention,
    experts,
    filters,
    logprobs,
    matmul,
    norm,
    ranking,
    rotary,
    routing,
    sample,
)
from rollout.kernels.triton.launch import compile_only
from rollout.kernels.triton.tiling import Card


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
        add_norm=norm.add_norm,
        route=routing.route,
        mix=partial(experts.mix, card),
        plan_adapters=adapters.plan_adapters,
        rotate_and_store=rotary.rotate_and_store,
        workspace_words=attention.workspace_words,
        plan_attention=partial(attention.plan_attention, card=card),
        cutoffs=filters.cutoffs,
        draw=sample.draw,
        advance=sample.advance,
        logprobs=logprobs.logprobs,
        entropy=logprobs.entropy,
        likeliest=ranking.likeliest,
    )
