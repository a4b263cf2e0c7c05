"""Low-rank adapters, as two grouped matmuls in which each adapter is an expert."""

from torch import Tensor

from rollout.kernels.layout import Adapt, LowRank
from rollout.kernels.triton.grouped import grouped_product
from rollout.kernels.triton.routing import list_slots
from rollout.kernels.triton.tiling import Card


def plan_adapters(card: Card, slot_of: Tensor, slots: int) -> Adapt:
    listing = list_slots(slot_of, slots)

    def adapt(x: Tensor, adapters: LowRank, out: Tensor) -> None:
        inner = x.new_empty(len(x), adapters.down.shape[1])
        grouped_product(card, x, adapters.down, listing, inner)
        grouped_product(card, inner, adapters.up, listing, out, adds=True)

    return adapt
