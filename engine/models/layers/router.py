"""The sigmoid router of DeepSeek-V3. An MoE layer without one routes by softmax."""

import torch
from torch import Tensor

from rollout.engine.models.scope import Scope
from rollout.engine.models.settings import require_values
from rollout.errors import ModelError
from rollout.kernels.layout import SigmoidRouting


class SigmoidRouter:
    """Its choice bias balances the experts' load. It is a float32 buffer, and has no gradient."""

    def __init__(self, scope: Scope) -> None:
        config, experts = scope.config, scope.config.n_routed_experts
        require_values(config, scoring_func="sigmoid", topk_method="noaux_tc")
        groups, top_groups = config.n_group, config.topk_group
        if not 0 < 2 * groups <= experts or experts % groups:
            raise ModelError(
                f"n_group={groups} does not make groups of 2 or more of {experts} experts"
            )
        if top_groups > groups or top_groups * experts // groups < config.num_experts_per_tok:
            raise ModelError(
                f"topk_group={top_groups} of {groups} groups cannot give "
                f"num_experts_per_tok={config.num_experts_per_tok}"
            )
        self._settings = groups, top_groups, float(config.routed_scaling_factor)
        self.choice_bias = scope.weight("e_score_correction_bias", experts, dtype=torch.float32)

    def routing(self, choice_bias: Tensor) -> SigmoidRouting:
        """As the kernels take it, given the tensor."""
        return SigmoidRouting(choice_bias, *self._settings)
