"""The arithmetic of one of the engine's steps, as the layers ask for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from rollout.engine.execution.attention_plan import StepAttention
from rollout.engine.models.layers import (
    Attention,
    ClampedExperts,
    Experts,
    LatentAttention,
    Linear,
    MoE,
    RecurrentLayer,
    RMSNorm,
)
from rollout.engine.models.layers.rope import RoPE
from rollout.engine.parallel.group import TPGroup
from rollout.kernels.backend import Backend
from rollout.kernels.fp8 import Matrix
from rollout.kernels.layout import Adapt, Gather, Heads, LayerCache, LowRank, Routed
from rollout.kernels.recurrent import LayerState, Recur
from rollout.weights.spec import WeightSpec
from rollout.weights.store import WeightStore


@dataclass(frozen=True)
class PagedContext:
    backend: Backend
    store: WeightStore
    caches: Mapping[int, tuple[int, LayerCache]]  # By layer, each with its cache group.
    states: Mapping[int, LayerState]
    positions: Tensor
    rope_tables: Mapping[RoPE, Tensor]
    attention: Mapping[Heads, StepAttention]
    recurrence: Recur | None = None
    adapters: tuple[Adapt, Mapping[str, LowRank]] | None = None
    tp_group: TPGroup | None = None  # If there are several ranks.
    experts: list[Tensor] = field(default_factory=list)  # Those that each MoE layer has chosen.

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        return self._adapted(x, layer, None)

    def gated_linear(self, x: Tensor, layer: Linear, gelu: bool) -> Tensor:
        if self.adapters is not None:
            return self._adapted(x, layer, gelu)
        return self.backend.gated_linear(x, *self._weight_and_bias(layer), gelu)

    def all_gather(self, x: Tensor) -> Tensor:
        return self.tp_group.gather(x) if self.tp_group else x

    def own_columns(self, x: Tensor) -> Tensor:
        return x.chunk(self.tp_group.size, 1)[self.tp_group.rank] if self.tp_group else x

    def squared_relu(self, x: Tensor) -> Tensor:
        return self.backend.squared_relu(x)

    def sigmoid_gate(self, x: Tensor, gates: Tensor, added: Tensor | None = None) -> Tensor:
        return self.backend.sigmoid_gate(x, gates, added)

    def weight(self, spec: WeightSpec, like: Tensor) -> Tensor:
        return self.store[spec]

    def logits(self, x: Tensor, spec: WeightSpec, bias: WeightSpec | None = None) -> Tensor:
        return self.backend.logits(x, self.store[spec], bias=self._tensor(bias))

    def route(self, logits: Tensor, layer: MoE) -> Routed:
        router = layer.sigmoid
        sigmoid = router.routing(self.store[router.choice_bias]) if router else None
        routed = Routed(*self.backend.route(logits, layer.top_k, layer.normalise, None, sigmoid))
        self.experts.append(routed.experts)
        return routed

    def moe(self, x: Tensor, routed: Routed, layer: Experts) -> Tensor:
        up, down = self.store.matrix(layer.up), self.store.matrix(layer.down)
        return self.backend.moe(x, *routed, up, down, self._gather, layer.activation)

    def clamped_moe(self, x: Tensor, routed: Routed, layer: ClampedExperts) -> Tensor:
        weights = layer.weights(*(self.store[spec] for spec in layer.specs))
        return self.backend.clamped_moe(x, *routed, weights, self._gather)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, layer: RMSNorm
    ) -> tuple[Tensor, Tensor]:
        weight = self.store[layer.weight]
        return self.backend.add_rms_norm(x, residual, weight, layer.eps, layer.offset)

    def attend(self, qkv: Tensor, layer: Attention) -> Tensor:
        (group, cache), table = self.caches[layer.index], self.rope_tables[layer.rope]
        norm = layer.head_norm(*[self.store[each.weight] for each in layer.qk_norms])
        attend, slots = self.attention[layer.heads]
        queries = self.backend.rotate_and_store(
            qkv, table, self.positions, slots[group], cache, norm, layer.rope_style
        )
        out = queries.new_empty(queries.flatten(1).shape)
        attend(queries, cache, layer.window, out, group, self._tensor(layer.sinks))
        return out

    def attend_latent(self, queries: Tensor, compressed: Tensor, layer: LatentAttention) -> Tensor:
        (group, cache), table = self.caches[layer.index], self.rope_tables[layer.rope]
        weights, value_up = layer.absorbed(self.store[layer.up], self.store[layer.norm.weight])
        attend, slots = self.attention[layer.heads]
        absorbed = self.backend.absorb_and_store(
            queries, compressed, table, self.positions, slots[group], cache, weights,
            layer.rope_style.interleaved,
        )  # fmt: skip
        latents = absorbed.new_empty(*absorbed.shape[:2], layer.heads.value_dim)
        attend(absorbed, cache, None, latents, group)
        return self.backend.head_linear(latents, value_up)

    def recur(self, projected: Tensor, layer: RecurrentLayer) -> Tensor:
        assert self.recurrence is not None
        weights = [self.store[spec] for spec in layer.weights]
        return layer.run(self.recurrence, projected, weights, self.states[layer.index])

    def _adapted(self, x: Tensor, layer: Linear, gelu: bool | None) -> Tensor:
        base = self.backend.linear(x, *self._weight_and_bias(layer))
        if self.adapters is None:
            return base
        adapt, by_linear = self.adapters
        return adapt(x, by_linear[layer.weight.name], base, gelu, overlap=True)

    def _weight_and_bias(self, layer: Linear) -> tuple[Matrix, Tensor | None]:
        return self.store.matrix(layer.weight), self._tensor(layer.bias)

    def _tensor(self, spec: WeightSpec | None) -> Tensor | None:
        return self.store[spec] if spec else None

    @property
    def _gather(self) -> Gather | None:
        return self.tp_group.gather if self.tp_group else None
