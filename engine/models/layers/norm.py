"""RMSNorm."""

from typing import Protocol

from torch import Tensor

from rollout.engine.models.scope import Scope


class RMSNorm:
    def __init__(
        self,
        scope: Scope,
        width: int | None = None,
        *,
        offset: float = 0.0,
        eps: float | None = None,
        name: str = "weight",
    ) -> None:
        """Its gain is `weight + offset`. The width and `eps` are by default the config's."""
        self.weight = scope.weight(name, width or scope.config.hidden_size)
        self.eps: float = scope.config.rms_norm_eps if eps is None else eps
        self.offset = offset


class NormContext(Protocol):
    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, layer: RMSNorm
    ) -> tuple[Tensor, Tensor]: ...
