"""The engine's operations as autograd functions. Only their forward passes have fixed bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from rollout.kernels.backend import Backend
from rollout.train.fusion import Fusion


class Join(Function):
    """For the small tensors, whose fused copy may as well be kept."""

    @staticmethod
    def forward(context: Any, fusion: Fusion, dtype: torch.dtype, *parts: Tensor) -> Tensor:
        context.fusion = fusion
        return fusion.join(parts, dtype).clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return None, None, *context.fusion.split(gradient.contiguous())


class Product(Function):
    """`multiply(x, weight, bias)`, where the weight is `parts` joined."""

    @staticmethod
    def forward(
        context: Any,
        multiply: Callable[[Tensor, Tensor, Tensor | None], Tensor],
        x: Tensor,
        bias: Tensor | None,
        fusion: Fusion,
        *parts: Tensor,
    ) -> Tensor:
        context.fusion, context.dtype = fusion, x.dtype
        context.save_for_backward(x if any(context.needs_input_grad[4:]) else None, *parts)
        return multiply(x, fusion.join(parts, x.dtype), bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> Any:
        (x, *parts), fusion, wanted = (
            context.saved_tensors,
            context.fusion,
            context.needs_input_grad,
        )
        gradient = gradient.to(context.dtype)
        of_x = gradient @ fusion.join(parts, context.dtype) if wanted[1] else None
        of_parts = [None] * len(parts) if x is None else fusion.split(gradient.T @ x)
        return None, of_x, gradient.sum(0) if wanted[2] else None, None, *of_parts


class Gate(Function):
    @staticmethod
    def forward(context: Any, backend: Backend, both: Tensor, gelu: bool) -> Tensor:
        context.backend, context.gelu = backend, gelu
        context.save_for_backward(both)
        return backend.gate(both, gelu)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> Any:
        (both,) = context.saved_tensors
        return None, context.backend.gate_gradient(both, gradient.contiguous(), context.gelu), None


class Exact(Function):
    """The value of `kernel`, with the gradient of `formula`: the same function in torch's terms.

    The backward pass runs the formula afresh, so nothing but the inputs is kept.
    """

    @staticmethod
    def forward(
        context: Any, kernel: Callable[..., Tensor], formula: Callable[..., Tensor], *inputs: Tensor
    ) -> Tensor:
        context.formula = formula
        context.save_for_backward(*inputs)
        return kernel(*inputs)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> Any:
        pairs = zip(context.saved_tensors, context.needs_input_grad[2:], strict=True)
        inputs = [each.detach().requires_grad_(is_wanted) for each, is_wanted in pairs]
        with torch.enable_grad(), torch.autocast(gradient.device.type, enabled=False):
            result = context.formula(*inputs)
        found = iter(torch.autograd.grad(result, [x for x in inputs if x.requires_grad], gradient))
        return None, None, *(next(found) if each.requires_grad else None for each in inputs)
