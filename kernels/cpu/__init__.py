"""Vectorised torch operations, arranged so that every reduction has a fixed shape."""

from functools import partial

import torch

from rollout.kernels.backend import Backend
from rollout.kernels.cpu import (
    activation,
    attention,
    filters,
    logprobs,
    lora,
    matmul,
    moe,
    norm,
    rope,
    sample,
    top_k,
)


def backend() -> Backend:
    products = matmul.Matmul()
    return Backend(
        fixed_kv_dtype=torch.float32,
        compile_only=None,
        linear=products.linear,
        gated_linear=products.gated_linear,
        gate=activation.gate,
        gate_gradient=activation.gate_gradient,
        logits=products.logits,
        add_rms_norm=norm.add_rms_norm,
        route=moe.route,
        moe=partial(moe.moe, products),
        plan_adapters=partial(lora.plan_adapters, products),
        rotate_and_store=rope.rotate_and_store,
        workspace_words=attention.workspace_words,
        plan_attention=attention.plan_attention,
        cutoffs=filters.cutoffs,
        draw=sample.draw,
        advance=sample.advance,
        logprobs=logprobs.logprobs,
        entropy=logprobs.entropy,
        likeliest=top_k.likeliest,
    )
