"""What the engine and the trainer know of a recurrent layer, of either kind."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from rollout.engine.models.layers.linear import LinearContext
from rollout.kernels.recurrent import LayerState, Recur, RecurrentHeads
from rollout.weights.spec import WeightSpec


class RecurrentLayer(Protocol):
    @property
    def index(self) -> int: ...
    @property
    def heads(self) -> RecurrentHeads: ...
    @property
    def weights(self) -> Sequence[WeightSpec]: ...

    def run(
        self, recur: Recur, projected: Tensor, weights: Sequence[Tensor], state: LayerState | None
    ) -> Tensor:
        """Calls its own kind of recurrence, given the tensors of `weights`."""


class RecurrentContext(LinearContext, Protocol):
    def recur(self, projected: Tensor, layer: RecurrentLayer) -> Tensor: ...
