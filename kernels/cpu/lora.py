"""Low-rank adapters, of which each token has one or none."""

from torch import Tensor

from rollout.kernels.cpu.activation import gate
from rollout.kernels.cpu.matmul import Matmul
from rollout.kernels.layout import Adapt, LowRank


def plan_adapters(products: Matmul, slot_of: Tensor, slots: int) -> Adapt:
    """Prepares one step. Token `i` has the adapter in `slot_of[i]`, or with `slots` none."""
    tokens_of = [(slot_of == slot).nonzero().flatten() for slot in range(slots)]

    def adapt(
        x: Tensor, adapters: LowRank, base: Tensor, gelu: bool | None = None, overlap: bool = False
    ) -> Tensor:
        out = base.clone()
        for tokens, down, up, rank in zip(tokens_of, *adapters, strict=True):
            if rank and len(tokens):  # Here the padding would change the order of the sum.
                inner = products.linear(x[tokens], down[:rank], None)
                change = products.logits(inner, up[:, :rank].contiguous())
                out[tokens] = (out[tokens] + change).to(out.dtype)
        return out if gelu is None else gate(out, gelu)

    return adapt
