"""Mamba2: a selective state space layer, with a recurrent state in place of KV.

Under tensor parallelism each rank has some of the groups, and their heads.
"""

from collections.abc import Sequence

from torch import Tensor

from rollout.engine.models.layers.linear import Linear
from rollout.engine.models.layers.recurrent import RecurrentContext
from rollout.engine.models.scope import Scope
from rollout.errors import ModelError
from rollout.kernels.recurrent import (
    MOST_MAMBA_GROUP,
    MOST_TAPS,
    LayerState,
    MambaHeads,
    MambaWeights,
    Recur,
)
from rollout.weights.spec import Section


class Mamba2:
    def __init__(self, scope: Scope, index: int, *, eps: float) -> None:
        self.index, self.eps, config, ranks = index, eps, scope.config, scope.tp_size
        groups, heads, taps = config.n_groups, config.mamba_num_heads, config.conv_kernel
        if heads % groups or heads // groups > MOST_MAMBA_GROUP:
            raise ModelError(
                f"mamba_num_heads={heads} is not 1 to {MOST_MAMBA_GROUP} times n_groups={groups}"
            )
        if taps > MOST_TAPS:
            raise ModelError(f"conv_kernel={taps} is over the limit of {MOST_TAPS}")
        if groups % ranks:
            raise ModelError(f"tensor_parallel={ranks} cannot share out n_groups={groups}")
        dims = config.ssm_state_size, config.mamba_head_dim, taps
        whole, self.heads = (MambaHeads(groups // n, heads // n, *dims) for n in (1, ranks))

        hidden, inner, channels = config.hidden_size, whole.columns[0], whole.channels
        shard = [Section(rows, unit=rows // groups) for rows in whole.columns]
        self.input = Linear(scope, "in_proj", hidden, shard, config.use_bias)
        self.output = Linear(scope, "out_proj", inner, [Section(hidden)], config.use_bias)
        self.linears = self.input, self.output
        self.weights = (  # As in `MambaWeights`.
            scope.weight(
                "conv1d.weight", channels, taps, shard=shard[1:4], stored=(channels, 1, taps)
            ),
            scope.weight("conv1d.bias", channels, shard=shard[1:4]),
            *(scope.weight(name, heads, shard=shard[4:]) for name in ("A_log", "dt_bias", "D")),
            scope.weight("norm.weight", inner, shard=shard[:1]),
        )

    def run(
        self, recur: Recur, projected: Tensor, weights: Sequence[Tensor], state: LayerState | None
    ) -> Tensor:
        return recur.mamba(projected, self.heads, MambaWeights(*weights), self.eps, state)

    def __call__(self, x: Tensor, context: RecurrentContext) -> Tensor:
        mixed = context.recur(context.linear(x, self.input), self)
        return context.all_gather(context.linear(context.all_gather(mixed), self.output))
