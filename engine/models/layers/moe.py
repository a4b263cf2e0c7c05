"""The mixture-of-experts (MoE) layer. Each token goes to `top_k` experts, and none is dropped."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from rollout.engine.models.layers.experts import ClampedExperts, Experts, ExpertsContext
from rollout.engine.models.layers.linear import Linear, LinearContext
from rollout.engine.models.layers.mlp import GatedMLP, SquaredReluMLP
from rollout.engine.models.layers.norm import NormContext
from rollout.engine.models.layers.router import SigmoidRouter
from rollout.engine.models.scope import Scope
from rollout.errors import ModelError
from rollout.kernels.layout import Routed
from rollout.weights.spec import Section, WeightSpec


class MoEContext(LinearContext, NormContext, ExpertsContext, Protocol):
    def weight(self, spec: WeightSpec, like: Tensor) -> Tensor:
        """A small weight that every rank holds, in the dtype of `like`."""

    def logits(self, x: Tensor, spec: WeightSpec, bias: WeightSpec | None = None) -> Tensor: ...
    def route(self, logits: Tensor, layer: "MoE") -> Routed: ...


class MoE:
    def __init__(
        self,
        scope: Scope,
        count: int,
        inner: int,
        *,
        experts: Callable[[Scope, int, int], Experts | ClampedExperts] = Experts,
        top_k: str = "num_experts_per_tok",  # The setting that has it.
        router: str = "gate",
        normalise: bool = True,  # Whether a token's routing weights add up to 1.
        sigmoid: SigmoidRouter | None = None,
        router_bias: bool = False,  # On the logits.
        shared: GatedMLP | SquaredReluMLP | None = None,  # For every token, and added last.
        shared_gate: bool = False,  # A sigmoid gate on that, as one more row of the router.
        latent: int | None = None,  # The experts' width, if a token is projected to it and back.
    ) -> None:
        self.top_k: int = getattr(scope.config, top_k)
        if not 0 < self.top_k <= count:
            raise ModelError(f"{top_k}={self.top_k} is not from 1 to {count}")
        self.num_experts, self.inner, self.normalise = count, inner, normalise
        self.shared, self.linears = shared, shared.linears if shared else ()
        self.sigmoid, self._has_shared_gate = sigmoid, shared_gate
        rows, hidden = {f"{router}.weight": [range(count)]}, scope.config.hidden_size
        if shared_gate:
            rows["shared_expert_gate.weight"] = [range(count, count + 1)]
        self.router = scope.weight(f"{router}.weight", count + shared_gate, hidden, fuses=rows)
        self.router_bias = scope.weight(f"{router}.bias", count) if router_bias else None
        self.experts = experts(scope / "experts", count, inner)
        self.widths, self._projections = {inner, shared.inner if shared else inner}, None
        if latent:
            self._projections = (
                Linear(scope, "fc1_latent_proj", hidden, [Section(latent)], False),
                Linear(scope, "fc2_latent_proj", latent, [Section(hidden)], False),
            )
            self.linears, self.widths = (*self.linears, *self._projections), {*self.widths, latent}

    def __call__(self, x: Tensor, context: MoEContext) -> Tensor:
        logits = context.logits(x, self.router, self.router_bias)
        routed = context.route(logits[:, : self.num_experts], self)
        if self._projections:
            inward, outward = self._projections
            out = self.experts(context.all_gather(context.linear(x, inward)), routed, context)
            out = context.linear(context.all_gather(out), outward)
        else:
            out = self.experts(x, routed, context)
        if self.shared:
            shared = self.shared.own_columns(x, context)
            if self._has_shared_gate:
                out = context.sigmoid_gate(shared, logits[:, -1:], out)
            else:
                out = out + shared
        return context.all_gather(out)
