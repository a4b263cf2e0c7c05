"""The mixture-of-experts (MoE) layer. Each token goes to `top_k` experts, and none is dropped."""

from typing import Protocol

from torch import Tensor

from rollout.engine.models.layers.linear import LinearContext
from rollout.engine.models.layers.mlp import GatedMLP
from rollout.engine.models.layers.router import SigmoidRouter
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import is_gelu
from rollout.errors import ModelError
from rollout.weights.spec import Section, WeightSpec


class MoEContext(LinearContext, Protocol):
    def logits(self, x: Tensor, spec: WeightSpec) -> Tensor: ...
    def moe(self, x: Tensor, logits: Tensor, layer: "MoE") -> Tensor: ...


class MoE:
    def __init__(
        self,
        scope: Scope,
        experts: int,
        inner: int,
        *,
        normalise: bool = True,
        sigmoid: SigmoidRouter | None = None,
        shared: GatedMLP | None = None,
        shared_gate: bool = False,
    ) -> None:
        """With `normalise`, a token's routing weights add up to 1. Every token also goes to the
        `shared` expert, which is added last. A `shared_gate` is one more row of the router."""
        config, hidden = scope.config, scope.config.hidden_size
        if is_gelu(config, "hidden_act"):
            raise ModelError(f"hidden_act={config.hidden_act!r} is not supported")
        self.top_k: int = config.num_experts_per_tok
        if not 0 < self.top_k <= experts:
            raise ModelError(f"num_experts_per_tok={self.top_k} is not from 1 to {experts}")
        self.num_experts, self.inner, self.normalise = experts, inner, normalise
        self.shared, self.linears = shared, shared.linears if shared else ()
        rows = {"gate.weight": [range(experts)]}
        self.sigmoid, self._has_shared_gate = sigmoid, shared_gate
        if shared_gate:
            rows["shared_expert_gate.weight"] = [range(experts, experts + 1)]
        self.router = scope.weight("gate.weight", experts + shared_gate, hidden, fuses=rows)
        self.gate_up = scope.weight(
            "experts.gate_up_proj", experts, 2 * inner, hidden, shard=[Section(inner)] * 2, fp8=True
        )
        self.down = scope.weight(
            "experts.down_proj", experts, hidden, inner, shard=[Section(hidden)], fp8=True
        )

    def __call__(self, x: Tensor, context: MoEContext) -> Tensor:
        logits = context.logits(x, self.router)
        out = context.moe(x, logits[:, : self.num_experts], self)
        if self.shared:
            shared = self.shared.own_columns(x, context)
            if self._has_shared_gate:
                out = context.sigmoid_gate(shared, logits[:, -1:], out)
            else:
                out = out + shared
        return context.all_gather(out)
