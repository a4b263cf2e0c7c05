"""The arithmetic of one of the engine's steps, as the layers ask for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from rollout.engine.models.layers import Attention, Linear, MoE, RMSNorm
from rollout.kernels.backend import Backend
from rollout.kernels.layout import Adapt, Attend, Gather, LayerCache, LowRank


@dataclass(frozen=True)
class PagedContext:
    """Under tensor parallelism a result has this rank's columns, and its reader gathers them."""

    backend: Backend
    caches: Sequence[tuple[int, LayerCache]]  # By layer, each with its cache group.
    positions: Tensor
    slot_mappings: Sequence[Tensor]  # By cache group.
    rope_tables: Sequence[Tensor]
    attention: Attend
    adapters: tuple[Adapt, Mapping[str, LowRank]] | None
    gather: Gather | None
    experts: list[Tensor] = field(default_factory=list)  # Those that each mixture has chosen.

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self._adapted(x, layer, None)

    def gated_linear(self, x: Tensor, layer: Linear, gelu: bool) -> Tensor:
        if self.adapters is not None:
            return self._adapted(x, layer, gelu)
        return self.backend.gated_linear(x, layer.weight, layer.bias, gelu)

    def moe(self, x: Tensor, layer: MoE) -> Tensor:
        logits = self.backend.logits(x, layer.router)
        experts, shares = self.backend.route(logits, layer.top_k, layer.normalise, None)
        self.experts.append(experts)
        return self.backend.moe(x, experts, shares, layer.gate_up, layer.down, self.gather)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, layer: RMSNorm
    ) -> tuple[Tensor, Tensor]:
        x = self._whole(x, layer.weight)
        return self.backend.add_rms_norm(x, residual, layer.weight, layer.eps, layer.offset)

    def attend(self, qkv: Tensor, layer: Attention) -> Tensor:
        (group, cache), table = self.caches[layer.index], self.rope_tables[layer.rotary]
        queries = self.backend.rotate_and_store(
            qkv, table, self.positions, self.slot_mappings[group], cache, layer.head_norm
        )
        mixed = queries.new_empty(queries.shape)
        self.attention(queries, cache, layer.window, mixed, group)
        return mixed

    def _adapted(self, x: Tensor, layer: Linear, gelu: bool | None) -> Tensor:
        x = self._whole(x, layer.weight)
        base = self.backend.linear(x, layer.weight, layer.bias)
        if self.adapters is None:
            return base
        adapt, by_linear = self.adapters
        return adapt(x, by_linear[layer.name], base, gelu, overlap=True)

    def _whole(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.gather(x) if self.gather and x.shape[1] < weight.shape[-1] else x
