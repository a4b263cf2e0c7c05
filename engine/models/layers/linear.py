"""A column-parallel linear layer: each rank computes some outputs, so no sum is ever split."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from torch import Tensor

from rollout.engine.models.scope import Scope
from rollout.weights.spec import Section, WeightSpec


class Linear:
    def __init__(
        self,
        scope: Scope,
        name: str,
        inputs: int,
        shard: Sequence[Section],
        bias: bool,
        fuses: Mapping[str, Sequence[range]] = {},
        *,
        fp8: bool = True,  # Whether it is in FP8 in a model that has such weights.
    ) -> None:
        """`shard` lists its outputs, and `fuses` those of each projection that it is made of."""

        def declare(kind: str, *width: int, fp8: bool = False) -> WeightSpec:
            outputs = sum(section.rows for section in shard)
            parts = {f"{projection}.{kind}": rows for projection, rows in fuses.items()}
            return scope.weight(
                f"{name}.{kind}", outputs, *width, fuses=parts, shard=shard, fp8=fp8
            )

        self.weight = declare("weight", inputs, fp8=fp8)
        self.bias = declare("bias") if bias else None


class LinearContext(Protocol):
    def linear(self, x: Tensor, layer: Linear) -> Tensor: ...
    def gated_linear(self, x: Tensor, layer: Linear, gelu: bool) -> Tensor: ...
    def squared_relu(self, x: Tensor) -> Tensor: ...
    def sigmoid_gate(self, x: Tensor, gates: Tensor, added: Tensor | None = None) -> Tensor: ...
    def all_gather(self, x: Tensor) -> Tensor:
        """From this rank's columns to all. Without tensor parallelism it returns `x`."""
