"""The experts of an MoE layer: one MLP each, with their weights stacked."""

from functools import partial
from typing import Protocol

from torch import Tensor

from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import is_gelu
from rollout.errors import ModelError
from rollout.kernels.layout import Activation, ClampedWeights, Routed
from rollout.weights.spec import Section


class ExpertsContext(Protocol):
    def moe(self, x: Tensor, routed: Routed, layer: "Experts") -> Tensor: ...
    def clamped_moe(self, x: Tensor, routed: Routed, layer: "ClampedExperts") -> Tensor: ...


class Experts:
    def __init__(
        self,
        scope: Scope,
        count: int,
        inner: int,
        *,
        activation: Activation | None = None,  # By default SwiGLU, which the config must name.
        width: int | None = None,  # Of their inputs and outputs. By default the hidden_size.
    ) -> None:
        config, width = scope.config, width or scope.config.hidden_size
        if activation is None and is_gelu(config, "hidden_act"):
            raise ModelError(f"hidden_act={config.hidden_act!r} is not supported")
        self.activation: Activation = activation or "swiglu"
        name, parts = ("up_proj", 1) if activation == "relu2" else ("gate_up_proj", 2)
        self.up = scope.weight(
            name, count, parts * inner, width, shard=[Section(inner)] * parts, fp8=True
        )
        self.down = scope.weight("down_proj", count, width, inner, shard=[Section(width)], fp8=True)

    def __call__(self, x: Tensor, routed: Routed, context: ExpertsContext) -> Tensor:
        """This rank's columns of each token's weighted sum."""
        return context.moe(x, routed, self)


class ClampedExperts:
    """gpt-oss's, with biases and a clamped SwiGLU. They lie as transformers has them, with their
    outputs as columns, so that neither an update nor a trainer has to transpose them."""

    def __init__(self, scope: Scope, count: int, inner: int) -> None:
        if scope.fp8_weights:
            raise ModelError('weight_dtype="fp8" is not supported with the experts of gpt-oss')
        config, hidden = scope.config, scope.config.hidden_size
        # Older versions of transformers have these constants in the model, not in the config.
        alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
        self._settings = float(alpha), float(limit)
        declare = partial(scope.weight, by_columns=True)
        pairs, outputs = [Section(2 * inner, unit=2)], [Section(hidden)]
        self.up = declare("gate_up_proj", count, hidden, 2 * inner, shard=pairs)
        up_bias = declare("gate_up_proj_bias", count, 2 * inner, shard=pairs)
        self.down = declare("down_proj", count, inner, hidden, shard=outputs)
        down_bias = declare("down_proj_bias", count, hidden, shard=outputs)
        self.specs = self.up, up_bias, self.down, down_bias

    def weights(self, *tensors: Tensor) -> ClampedWeights:
        """As the kernels take them, given the tensors of `specs`."""
        up, up_bias, down, down_bias = tensors
        return ClampedWeights(up, up_bias, down, down_bias, *self._settings)

    def __call__(self, x: Tensor, routed: Routed, context: ExpertsContext) -> Tensor:
        return context.clamped_moe(x, routed, self)
