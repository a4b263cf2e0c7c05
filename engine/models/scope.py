"""Where a layer declares its weights, under the names that transformers gives them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from rollout.errors import ModelError
from rollout.weights.entry import row_count
from rollout.weights.spec import Part, Section, WeightSpec


@dataclass(frozen=True)
class Scope:
    """One of transformers' modules. `scope / "mlp"` is a submodule."""

    config: Any
    dtype: torch.dtype
    tp_size: int
    fp8_weights: bool = False
    prefix: str = ""
    declared: list[WeightSpec] = field(default_factory=list)  # The whole model's, in memory order.

    def __truediv__(self, child: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{child}.")

    def weight(
        self,
        name: str,
        *shape: int,
        fuses: Mapping[str, Sequence[range]] = {},
        shard: Sequence[Section] = (),
        by_columns: bool = False,
        tied_to: str | None = None,
        stored: tuple[int, ...] | None = None,  # The parameter's shape, if that differs.
        dtype: torch.dtype | None = None,  # By default the model's.
        fp8: bool = False,  # Whether it is in FP8 in a model that has such weights.
    ) -> WeightSpec:
        """By default it is the parameter of this name, and every rank holds all of it.

        `fuses` has the rows of each parameter that it is made of instead.
        """
        name, parts = self.prefix + name, {}
        if min(shape) < 1:
            raise ValueError(f"{name} would have the shape {list(shape)}")
        for part, rows in fuses.items():
            parts[self.prefix + part] = Part((sum(map(len, rows)), *shape[1:]), rows)
        parts = parts or {name: Part(stored or shape, [range(row_count(shape))])}
        height = shape[1] if len(shape) == 3 else shape[0]
        shard = shard or [Section(height, unit=height)]
        if (fp8 := fp8 and self.fp8_weights) and shape[-1] % 16:
            raise ModelError(
                f"FP8 weights need their inputs in multiples of 16, and {name} has {shape[-1]}"
            )
        spec = WeightSpec(name, shape, dtype or self.dtype, parts, shard, tied_to, fp8, by_columns)
        self.declared.append(spec)
        return spec
