"""The engine's operations as autograd functions. Only their forward passes have fixed bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from rollout.kernels.backend import Backend
from rollout.train.fusion import fuse, fuse_matrix, split
from rollout.weights.spec import WeightSpec


class Fuse(Function):
    """For the small tensors, whose fused copy may as well be kept."""

    @staticmethod
    def forward(ctx: Any, spec: WeightSpec, dtype: torch.dtype, *parts: Tensor) -> Tensor:
        ctx.spec = spec
        return fuse(spec, parts, dtype).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, None, *split(ctx.spec, gradient.contiguous())


class Gemm(Function):
    """`multiply(x, weight, bias)`, where the weight is `parts` fused. The backward pass takes
    the weight and `x` as they were before any rounding to FP8."""

    @staticmethod
    def forward(
        ctx: Any,
        multiply: Callable[[Tensor, Any, Tensor | None], Tensor],
        x: Tensor,
        bias: Tensor | None,
        spec: WeightSpec,
        *parts: Tensor,
    ) -> Tensor:
        ctx.spec, ctx.dtype = spec, x.dtype
        ctx.save_for_backward(x if any(ctx.needs_input_grad[4:]) else None, *parts)
        return multiply(x, fuse_matrix(spec, parts, x.dtype), bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (x, *parts), spec, wanted = ctx.saved_tensors, ctx.spec, ctx.needs_input_grad
        gradient = gradient.to(ctx.dtype)
        of_x = gradient @ fuse(spec, parts, ctx.dtype) if wanted[1] else None
        of_parts = [None] * len(parts) if x is None else split(spec, gradient.T @ x)
        return None, of_x, gradient.sum(0) if wanted[2] else None, None, *of_parts


class Gate(Function):
    @staticmethod
    def forward(ctx: Any, backend: Backend, both: Tensor, gelu: bool) -> Tensor:
        ctx.backend, ctx.gelu = backend, gelu
        ctx.save_for_backward(both)
        return backend.gate(both, gelu)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (both,) = ctx.saved_tensors
        return None, ctx.backend.gate_gradient(both, gradient.contiguous(), ctx.gelu), None


class Exact(Function):
    """The value of `kernel`, with the gradient of `formula`: the same function in plain torch.

    The backward pass runs the formula afresh, so nothing but the inputs is kept.
    """

    @staticmethod
    def forward(
        ctx: Any, kernel: Callable[..., Tensor], formula: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        return kernel(*inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad[2:], strict=True)
        inputs = [each.detach().requires_grad_(is_wanted) for each, is_wanted in pairs]
        with torch.enable_grad(), torch.autocast(gradient.device.type, enabled=False):
            result = ctx.formula(*inputs)
        found = iter(torch.autograd.grad(result, [x for x in inputs if x.requires_grad], gradient))
        return None, None, *(next(found) if each.requires_grad else None for each in inputs)
