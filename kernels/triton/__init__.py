"""Triton kernels for NVIDIA GPUs."""

from rollout.kernels.backend import Backend
from rollout.kernels.triton import attention, filters, logprobs, matmul, norm, rotary, sample
from rollout.kernels.triton.tiling import Card


def backend(card: Card | None = None) -> Backend:
    products = matmul.Matmul(card or Card.current())
    return Backend(
        kv_dtype=None,
        linear=products.linear,
        gated_linear=products.gated_linear,
        logits=products.logits,
        add_norm=norm.add_norm,
        rotate_and_store=rotary.rotate_and_store,
        workspace_words=attention.workspace_words,
        plan_attention=attention.plan_attention,
        cutoffs=filters.cutoffs,
        draw=sample.draw,
        advance=sample.advance,
        logprobs=logprobs.logprobs,
        entropy=logprobs.entropy,
    )
