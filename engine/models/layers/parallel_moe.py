"""Gemma 4's MoE: experts beside a dense MLP, each between two norms of its own."""

from functools import partial

from torch import Tensor

from rollout.engine.models.layers.experts import Experts
from rollout.engine.models.layers.mlp import GatedMLP
from rollout.engine.models.layers.moe import MoE, MoEContext
from rollout.engine.models.layers.norm import RMSNorm
from rollout.engine.models.scope import Scope


class ParallelMoE(MoE):
    """It takes the residual stream with no norm, and its scope is the whole block's."""

    def __init__(self, scope: Scope, dense: GatedMLP) -> None:
        config, experts = scope.config, partial(Experts, activation="geglu")
        super().__init__(
            scope, config.num_experts, config.moe_intermediate_size, experts=experts,
            top_k="top_k_experts", router="router.proj", shared=dense,
        )  # fmt: skip
        self._dense = dense
        self._router_norm = RMSNorm(scope / "router", name="scale")
        self._expert_scales = scope.weight("router.per_expert_scale", config.num_experts)
        self._before_dense = RMSNorm(scope / "pre_feedforward_layernorm")
        self._after_dense = RMSNorm(scope / "post_feedforward_layernorm_1")
        self._before_experts = RMSNorm(scope / "pre_feedforward_layernorm_2")
        self._after_experts = RMSNorm(scope / "post_feedforward_layernorm_2")

    def __call__(self, x: Tensor, context: MoEContext) -> Tensor:
        def normed(rows: Tensor, norm: RMSNorm) -> Tensor:
            return context.add_rms_norm(rows, None, norm)[0]

        logits = context.logits(normed(x, self._router_norm), self.router)
        routed = context.route(logits * x.shape[1] ** -0.5, self)
        scales = context.weight(self._expert_scales, x)[routed.experts]
        routed = routed._replace(weights=routed.weights * scales)
        sparse = context.all_gather(self.experts(normed(x, self._before_experts), routed, context))
        dense = self._dense(normed(x, self._before_dense), context)
        return normed(dense, self._after_dense) + normed(sparse, self._after_experts)
