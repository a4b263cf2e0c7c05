"""The arithmetic of a trainer's forward pass, as the engine's layers ask for it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rollout.engine.models.layers import Attention, Linear, MoE, RMSNorm
from rollout.kernels.backend import Backend
from rollout.kernels.layout import LowRank
from rollout.train.attention import PackedAttention, Settings
from rollout.train.experts import moe_formula
from rollout.train.gradients import Exact, Gate, Gemm, Join


@contextmanager
def as_on_the_engine(device: torch.device) -> Iterator[None]:
    """Turns autocast off and makes the device current, as on the engine's thread."""
    gpu = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with gpu, torch.autocast(device.type, enabled=False):
        yield


class TrainingContext:
    """Its layers hold a `Weight` for each tensor. It is no dataclass, or FSDP would look inside
    and round the rotary table."""

    def __init__(
        self,
        backend: Backend,
        attention: PackedAttention | None = None,
        experts: Tensor | None = None,
    ) -> None:
        """`experts` is [MoE layers, tokens, top_k], if the routing is replayed."""
        self._backend = backend
        self._attention = attention
        self._experts = experts

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        weight: Any = layer.weight
        bias = None if layer.bias is None else _joined(layer.bias, x.dtype)
        out: Tensor = Gemm.apply(self._backend.linear, x, bias, weight.fusion, *weight.parts)
        if weight.factors is not None:
            out = Exact.apply(self._adapted, _adapted_formula, out, x, *weight.factors)
        return out

    def gated_linear(self, x: Tensor, layer: Linear, gelu: bool) -> Tensor:
        out: Tensor = Gate.apply(self._backend, self.linear(x, layer), gelu)
        return out

    def moe(self, x: Tensor, layer: MoE) -> Tensor:
        backend, logits = self._backend, self.logits(x, layer.router)
        given = None if self._experts is None else self._experts[layer.index]
        experts, routing_weights = backend.route(
            logits.detach(), layer.top_k, layer.normalise, given
        )
        weights: tuple[Any, ...] = (layer.gate_up, layer.down)

        def kernel(x: Tensor, _: Tensor, *parts: Tensor) -> Tensor:
            pairs = zip(weights, parts, strict=True)
            gate_up, down = (weight.fusion.join([part], x.dtype) for weight, part in pairs)
            return backend.moe(x, experts, routing_weights, gate_up, down, None)

        formula = partial(moe_formula, experts, layer.normalise)
        out: Tensor = Exact.apply(kernel, formula, x, logits, *(each.parts[0] for each in weights))
        return out

    def logits(self, x: Tensor, weight: Any) -> Tensor:
        def multiply(x: Tensor, whole: Tensor, _: None) -> Tensor:
            return self._backend.logits(x, whole)

        out: Tensor = Gemm.apply(multiply, x, None, weight.fusion, *weight.parts)
        return out

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, layer: RMSNorm
    ) -> tuple[Tensor, Tensor]:
        eps, offset = layer.eps, layer.offset

        def kernel(summed: Tensor, gain: Tensor) -> Tensor:
            return self._backend.add_rms_norm(summed, None, gain, eps, offset)[0]

        def formula(summed: Tensor, gain: Tensor) -> Tensor:
            return F.rms_norm(summed, gain.shape, gain + offset, eps)

        summed = x if residual is None else x + residual
        return Exact.apply(kernel, formula, summed, _joined(layer.weight, x.dtype)), summed

    def attend(self, qkv: Tensor, layer: Attention) -> Tensor:
        attention, norm = self._attention, layer.head_norm
        assert attention is not None
        gains = [_joined(each, qkv.dtype) for each in (norm.query, norm.key)] if norm else []
        settings = Settings(layer.window, layer.rotary, *(norm[2:] if norm else ()))
        kernel, formula = partial(attention.kernel, settings), partial(attention.formula, settings)
        out: Tensor = Exact.apply(kernel, formula, qkv, *gains)
        return out

    def _adapted(self, out: Tensor, x: Tensor, lora_a: Tensor, lora_b: Tensor) -> Tensor:
        adapt = self._backend.plan_adapters(x.new_zeros(len(x), dtype=torch.int32), 1)
        return adapt(x, LowRank(lora_a[None], lora_b[None], [len(lora_a)]), out)


def _adapted_formula(out: Tensor, x: Tensor, lora_a: Tensor, lora_b: Tensor) -> Tensor:
    return out + x @ lora_a.T @ lora_b.T


def _joined(weight: Any, dtype: torch.dtype) -> Tensor:
    whole: Tensor = Join.apply(weight.fusion, dtype, *weight.parts)
    return whole
