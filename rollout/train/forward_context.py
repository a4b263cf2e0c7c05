"""The arithmetic of a trainer's forward pass, as the engine's layers ask for it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.engine.models.layers import (
    Attention,
    ClampedExperts,
    Experts,
    LatentAttention,
    Linear,
    MoE,
    RecurrentLayer,
    RMSNorm,
)
from rollout.kernels.backend import Backend
from rollout.kernels.layout import ClampedWeights, Heads, LowRank, Routed
from rollout.train.attention import TreeAttention
from rollout.train.experts import activated, clamped_moe_formula, moe_formula, routing_formula
from rollout.train.fusion import Unfused, fuse, fuse_matrix
from rollout.train.gradients import Exact, Fuse, Gate, Gemm
from rollout.train.latent_attention import TreeLatentAttention
from rollout.train.recurrence import TreeRecurrence
from rollout.weights.spec import WeightSpec


@contextmanager
def as_on_the_engine(device: torch.device) -> Iterator[None]:
    """Turns autocast off and makes the device current, as on the engine's thread."""
    gpu = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with gpu, torch.autocast(device.type, enabled=False):
        yield


@dataclass(frozen=True)
class TrainingContext:
    backend: Backend
    weights: Mapping[str, Unfused]  # Of the module that is running.
    attention: Mapping[Heads, TreeAttention | TreeLatentAttention] = field(default_factory=dict)
    recurrence: TreeRecurrence | None = None
    experts: Mapping[MoE, Tensor] | None = None  # Each [tokens, top_k], if routing is replayed.

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        parameters, factors = self.weights[layer.weight.name]
        bias = self._fused(layer.bias, x.dtype) if layer.bias else None
        out: Tensor = Gemm.apply(self.backend.linear, x, bias, layer.weight, *parameters)
        if factors is not None:
            out = Exact.apply(self._adapted, _adapted_formula, out, x, *factors)
        return out

    def gated_linear(self, x: Tensor, layer: Linear, gelu: bool) -> Tensor:
        out: Tensor = Gate.apply(self.backend, self.linear(x, layer), gelu)
        return out

    def all_gather(self, x: Tensor) -> Tensor:
        return x

    own_columns = all_gather

    def squared_relu(self, x: Tensor) -> Tensor:
        formula = partial(activated, activation="relu2")
        out: Tensor = Exact.apply(self.backend.squared_relu, formula, x)
        return out

    def sigmoid_gate(self, x: Tensor, gates: Tensor, added: Tensor | None = None) -> Tensor:
        inputs = (x, gates) if added is None else (x, gates, added)
        out: Tensor = Exact.apply(self.backend.sigmoid_gate, _gate_formula, *inputs)
        return out

    def route(self, logits: Tensor, layer: MoE) -> Routed:
        given, sigmoid = None if self.experts is None else self.experts[layer], None
        if router := layer.sigmoid:
            sigmoid = router.routing(self._fused(router.choice_bias, torch.float32))
        experts, weights = self.backend.route(
            logits.detach(), layer.top_k, layer.normalise, given, sigmoid
        )
        formula = partial(routing_formula, experts, layer.normalise, sigmoid)
        return Routed(experts, Exact.apply(lambda _: weights.clone(), formula, logits))

    def moe(self, x: Tensor, routed: Routed, layer: Experts) -> Tensor:
        def kernel(x: Tensor, weights: Tensor, up: Tensor, down: Tensor) -> Tensor:
            both = fuse_matrix(layer.up, [up], x.dtype), fuse_matrix(layer.down, [down], x.dtype)
            return self.backend.moe(x, routed.experts, weights, *both, None, layer.activation)

        formula = partial(moe_formula, routed.experts, layer.activation)
        up, down = (self.weights[spec.name].parameters[0] for spec in (layer.up, layer.down))
        out: Tensor = Exact.apply(kernel, formula, x, routed.weights, up, down)
        return out

    def clamped_moe(self, x: Tensor, routed: Routed, layer: ClampedExperts) -> Tensor:
        def weights(*parameters: Tensor) -> ClampedWeights:
            pairs = zip(layer.specs, parameters, strict=True)
            return layer.weights(*(fuse(spec, [each], x.dtype) for spec, each in pairs))

        def kernel(x: Tensor, routing_weights: Tensor, *parameters: Tensor) -> Tensor:
            return self.backend.clamped_moe(
                x, routed.experts, routing_weights, weights(*parameters)
            )

        def formula(x: Tensor, routing_weights: Tensor, *parameters: Tensor) -> Tensor:
            rounded = layer.weights(*(each.to(x.dtype) for each in parameters))
            return clamped_moe_formula(routed.experts, x, routing_weights, rounded)

        parameters = (self.weights[spec.name].parameters[0] for spec in layer.specs)
        out: Tensor = Exact.apply(kernel, formula, x, routed.weights, *parameters)
        return out

    def weight(self, spec: WeightSpec, like: Tensor) -> Tensor:
        return self._fused(spec, like.dtype)

    def logits(self, x: Tensor, spec: WeightSpec, bias: WeightSpec | None = None) -> Tensor:
        def multiply(x: Tensor, whole: Tensor, added: Tensor | None) -> Tensor:
            return self.backend.logits(x, whole, bias=added)

        added = self._fused(bias, x.dtype) if bias else None
        out: Tensor = Gemm.apply(multiply, x, added, spec, *self.weights[spec.name].parameters)
        return out

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, layer: RMSNorm
    ) -> tuple[Tensor, Tensor]:
        def kernel(summed: Tensor, gain: Tensor) -> Tensor:
            return self.backend.add_rms_norm(summed, None, gain, layer.eps, layer.offset)[0]

        def formula(summed: Tensor, gain: Tensor) -> Tensor:
            return F.rms_norm(summed, gain.shape, gain + layer.offset, layer.eps)

        summed = x if residual is None else x + residual
        return Exact.apply(kernel, formula, summed, self._fused(layer.weight, x.dtype)), summed

    def attend(self, qkv: Tensor, layer: Attention) -> Tensor:
        tree = self.attention[layer.heads]
        assert isinstance(tree, TreeAttention)
        gains = [self._fused(each.weight, qkv.dtype) for each in layer.qk_norms]
        sinks = self._fused(layer.sinks, qkv.dtype) if layer.sinks else None
        return tree(layer, qkv, sinks, *gains)

    def attend_latent(self, queries: Tensor, compressed: Tensor, layer: LatentAttention) -> Tensor:
        tree = self.attention[layer.heads]
        assert isinstance(tree, TreeLatentAttention)
        weights = [self._fused(spec, queries.dtype) for spec in (layer.up, layer.norm.weight)]
        kernel, formula = partial(tree.kernel, layer), partial(tree.formula, layer)
        out: Tensor = Exact.apply(kernel, formula, queries, compressed, *weights)
        return out

    def recur(self, projected: Tensor, layer: RecurrentLayer) -> Tensor:
        recurrence = self.recurrence
        assert recurrence is not None
        weights = [self._fused(spec, projected.dtype).view(spec.shape) for spec in layer.weights]
        kernel, formula = partial(recurrence.kernel, layer), partial(recurrence.formula, layer)
        out: Tensor = Exact.apply(kernel, formula, projected, *weights)
        return out

    def _fused(self, spec: WeightSpec, dtype: torch.dtype) -> Tensor:
        whole: Tensor = Fuse.apply(spec, dtype, *self.weights[spec.name].parameters)
        return whole

    def _adapted(self, out: Tensor, x: Tensor, lora_a: Tensor, lora_b: Tensor) -> Tensor:
        adapt = self.backend.plan_adapters(x.new_zeros(len(x), dtype=torch.int32), 1)
        return adapt(x, LowRank(lora_a[None], lora_b[None], [len(lora_a)]), out)


def _gate_formula(x: Tensor, gates: Tensor, added: Tensor | float = 0.0) -> Tensor:
    return x * gates.sigmoid().to(x.dtype) + added


def _adapted_formula(out: Tensor, x: Tensor, lora_a: Tensor, lora_b: Tensor) -> Tensor:
    return out + x @ lora_a.T @ lora_b.T
