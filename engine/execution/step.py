"""The arithmetic of one of the engine's steps, as the layers ask for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from rollout.engine.models.layers import Attention, Linear, Norm
from rollout.kernels.backend import Backend
from rollout.kernels.layout import Attend, LayerCache


@dataclass(frozen=True)
class PagedStep:
    backend: Backend
    caches: Sequence[LayerCache]
    positions: Tensor
    slots: Tensor
    rotary_table: Tensor
    attention: Attend

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self.backend.linear(x, layer.weight, layer.bias)

    def gated_linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self.backend.gated_linear(x, layer.weight, layer.bias)

    def add_norm(self, x: Tensor, residual: Tensor | None, layer: Norm) -> tuple[Tensor, Tensor]:
        return self.backend.add_norm(x, residual, layer.weight, layer.eps)

    def attend(self, qkv: Tensor, layer: Attention) -> Tensor:
        cache = self.caches[layer.index]
        queries = self.backend.rotate_and_store(
            qkv, self.rotary_table, self.positions, self.slots, cache, layer.head_norm
        )
        mixed = queries.new_empty(queries.shape)
        self.attention(queries, cache, layer.window, mixed)
        return mixed
