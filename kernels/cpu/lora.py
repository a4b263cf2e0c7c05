"""Batched LoRA, where each token has one adapter or none."""

from torch import Tensor

from rollout.kernels.backend import Backend
from rollout.kernels.cpu.activation import gate
from rollout.kernels.layout import Adapt, LowRank


def plan_adapters(backend: Backend, slot_of: Tensor, slots: int) -> Adapt:
    tokens_of = [(slot_of == slot).nonzero().flatten() for slot in range(slots)]

    def adapt(
        x: Tensor, adapters: LowRank, base: Tensor, gelu: bool | None = None, overlap: bool = False
    ) -> Tensor:
        out = base.clone()
        for tokens, lora_a, lora_b, rank in zip(tokens_of, *adapters, strict=True):
            if rank and len(tokens):  # Cut to its rank: on a CPU, padding would change the bits.
                inner = backend.linear(x[tokens], lora_a[:rank], None)
                delta = backend.logits(inner, lora_b[:, :rank].contiguous())
                out[tokens] = (out[tokens] + delta).to(out.dtype)
        return out if gelu is None else gate(out, gelu)

    return adapt
