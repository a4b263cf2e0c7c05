"""Dense MLPs: gated by SwiGLU or GeGLU, or with a squared ReLU."""

from torch import Tensor

from rollout import checks
from rollout.engine.models.layers.linear import Linear, LinearContext
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import is_gelu
from rollout.errors import ModelError
from rollout.weights.spec import Section


class GatedMLP:
    def __init__(
        self,
        scope: Scope,
        *,
        inner: int | None = None,  # By default the config's intermediate_size.
        bias: bool = False,
        activation: str = "hidden_act",  # The setting that names it.
        fused: bool = False,  # Whether transformers has one gate_up_proj too, the gates on top.
    ) -> None:
        hidden = scope.config.hidden_size
        inner = scope.config.intermediate_size if inner is None else inner
        self.inner: int = checks.integer("intermediate_size", inner, 1, ModelError)
        self.gelu = is_gelu(scope.config, activation)
        # Gate and up rows alternate, so that the GEMM's epilogue has both halves of each pair.
        gate, up = range(0, 2 * inner, 2), range(1, 2 * inner, 2)
        fuses = {"gate_up_proj": [gate, up]} if fused else {"gate_proj": [gate], "up_proj": [up]}
        self.gate_up = Linear(scope, "gate_up_proj", hidden, [Section(2 * inner, 2)], bias, fuses)
        self.down = Linear(scope, "down_proj", inner, [Section(hidden)], bias)
        self.linears: tuple[Linear, ...] = self.gate_up, self.down

    def __call__(self, x: Tensor, context: LinearContext) -> Tensor:
        return context.all_gather(self.own_columns(x, context))

    def own_columns(self, x: Tensor, context: LinearContext) -> Tensor:
        inner = context.all_gather(context.gated_linear(x, self.gate_up, self.gelu))
        return context.linear(inner, self.down)


class SquaredReluMLP:
    def __init__(self, scope: Scope, inner: int, *, bias: bool = False) -> None:
        self.inner: int = checks.integer("intermediate_size", inner, 1, ModelError)
        hidden = scope.config.hidden_size
        self.up = Linear(scope, "up_proj", hidden, [Section(inner)], bias)
        self.down = Linear(scope, "down_proj", inner, [Section(hidden)], bias)
        self.linears: tuple[Linear, ...] = self.up, self.down

    def __call__(self, x: Tensor, context: LinearContext) -> Tensor:
        return context.all_gather(self.own_columns(x, context))

    def own_columns(self, x: Tensor, context: LinearContext) -> Tensor:
        inner = context.all_gather(context.squared_relu(context.linear(x, self.up)))
        return context.linear(inner, self.down)
