"""One step's recurrent layers, of either kind."""

from torch import Tensor

from rollout.kernels.recurrent import Recur, Runs
from rollout.kernels.triton.gemm.tiling import Card
from rollout.kernels.triton.recurrent import delta_net, delta_rule, mamba
from rollout.kernels.triton.recurrent.step import Step


class _Recurrence(Step):
    __call__ = delta_net.delta_net
    mamba = mamba.mamba


def plan_recurrence(
    runs: Runs, positions: Tensor, is_live: Tensor, bases: Tensor | None, card: Card
) -> Recur:
    spans = delta_rule.choose_folds(runs.runs, positions, is_live, bases)
    return _Recurrence(runs, spans, positions, is_live, card)
