"""The mixture-of-experts (MoE) layer. Each token goes to `top_k` experts, and none is dropped."""

from typing import Protocol

from torch import Tensor

from rollout.engine.models.layers.linear import LinearContext
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import is_gelu
from rollout.errors import ModelError
from rollout.weights.spec import Section


class MoEContext(LinearContext, Protocol):
    def moe(self, x: Tensor, layer: "MoE") -> Tensor: ...


class MoE:
    def __init__(self, scope: Scope, experts: int, inner: int, *, normalise: bool = True) -> None:
        """With `normalise`, a token's routing weights add up to 1."""
        config, hidden = scope.config, scope.config.hidden_size
        if is_gelu(config, "hidden_act"):
            raise ModelError(f"hidden_act={config.hidden_act!r} is not supported")
        self.top_k: int = config.num_experts_per_tok
        if not 0 < self.top_k <= experts:
            raise ModelError(f"num_experts_per_tok={self.top_k} is not from 1 to {experts}")
        self.num_experts, self.inner, self.normalise = experts, inner, normalise
        self.router = scope.weight("gate.weight", experts, hidden)
        self.gate_up = scope.weight(
            "experts.gate_up_proj", experts, 2 * inner, hidden, shard=[Section(inner)] * 2
        )
        self.down = scope.weight(
            "experts.down_proj", experts, hidden, inner, shard=[Section(hidden)]
        )

    def __call__(self, x: Tensor, context: MoEContext) -> Tensor:
        return context.all_gather(context.moe(x, self))
