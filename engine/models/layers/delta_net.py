"""The gated delta net: linear attention, with a recurrent state in place of KV.

Under tensor parallelism each rank has some of the key heads, and their value heads.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from rollout.engine.models.layers.linear import Linear
from rollout.engine.models.layers.norm import RMSNorm
from rollout.engine.models.layers.recurrent import RecurrentContext
from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import is_gelu
from rollout.errors import ModelError
from rollout.kernels.recurrent import (
    MOST_GROUP,
    MOST_TAPS,
    DeltaHeads,
    DeltaWeights,
    LayerState,
    Recur,
)
from rollout.weights.spec import Section


class GatedDeltaNet:
    def __init__(self, scope: Scope, index: int, *, by_key_head: bool = False) -> None:
        """With `by_key_head`, transformers' projections list all rows of one key head together."""
        self.index, config, ranks = index, scope.config, scope.tp_size
        keys, values = config.linear_num_key_heads, config.linear_num_value_heads
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        if is_gelu(config, "hidden_act"):
            raise ModelError(f"hidden_act={config.hidden_act!r} is not supported")
        if values % keys or values // keys > MOST_GROUP:
            raise ModelError(
                f"linear_num_value_heads={values} is not 1 to {MOST_GROUP} times {keys} key heads"
            )
        if (taps := config.linear_conv_kernel_dim) > MOST_TAPS:
            raise ModelError(f"linear_conv_kernel_dim={taps} is over the limit of {MOST_TAPS}")
        if keys % ranks:
            raise ModelError(f"tensor_parallel={ranks} cannot share out {keys} linear key heads")
        whole = DeltaHeads(keys, values, key_dim, value_dim, taps)
        self.heads = DeltaHeads(keys // ranks, values // ranks, key_dim, value_dim, taps)

        shard = [Section(rows, unit=rows // keys) for rows in whole.columns]
        self.inputs = _inputs(scope, shard, _projections(whole, by_key_head))
        self.output = Linear(
            scope, "out_proj", values * value_dim, [Section(config.hidden_size)], False
        )
        self.linears = *self.inputs, self.output
        stored = whole.channels, 1, taps
        conv = scope.weight("conv1d.weight", whole.channels, taps, shard=shard[:3], stored=stored)
        decay = [scope.weight(name, values, shard=shard[-1:]) for name in ("A_log", "dt_bias")]
        self.norm = RMSNorm(scope / "norm", value_dim)
        self.weights = conv, *decay, self.norm.weight  # As in `DeltaWeights`.

    def run(
        self, recur: Recur, projected: Tensor, weights: Sequence[Tensor], state: LayerState | None
    ) -> Tensor:
        return recur(projected, self.heads, DeltaWeights(*weights), self.norm.eps, state)

    def __call__(self, x: Tensor, context: RecurrentContext) -> Tensor:
        parts = [context.linear(x, each) for each in self.inputs]
        mixed = context.recur(parts[0] if len(parts) == 1 else torch.cat(parts, 1), self)
        return context.all_gather(context.linear(context.all_gather(mixed), self.output))


def _inputs(scope: Scope, shard: list[Section], fuses: dict[str, list[range]]) -> list[Linear]:
    """One fused projection. Beside FP8 weights, the two gates' rows keep their precision."""
    hidden = scope.config.hidden_size
    if not scope.fp8_weights:
        return [Linear(scope, "in_proj", hidden, shard, False, fuses)]
    first = sum(section.rows for section in shard[:4])
    wide = {name: runs for name, runs in fuses.items() if runs[0].start < first}
    gates = {
        name: [range(run.start - first, run.stop - first) for run in runs]
        for name, runs in fuses.items()
        if name not in wide
    }
    return [
        Linear(scope, "in_proj", hidden, shard[:4], False, wide),
        Linear(scope, "in_proj_gates", hidden, shard[4:], False, gates, fp8=False),
    ]


def _projections(heads: DeltaHeads, by_key_head: bool) -> dict[str, list[range]]:
    ends = accumulate(heads.columns)
    sections = [range(end - rows, end) for end, rows in zip(ends, heads.columns, strict=True)]
    if not by_key_head:
        gates, betas, decays = ([each] for each in sections[3:])
        qkv = [range(heads.channels)]
        return {"in_proj_qkv": qkv, "in_proj_z": gates, "in_proj_b": betas, "in_proj_a": decays}

    def interleaved(some: list[range]) -> list[range]:
        return [
            rows[head * len(rows) // heads.key : (head + 1) * len(rows) // heads.key]
            for head in range(heads.key)
            for rows in some
        ]

    return {"in_proj_qkvz": interleaved(sections[:4]), "in_proj_ba": interleaved(sections[4:])}
