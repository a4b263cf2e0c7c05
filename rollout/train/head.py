"""Logprobs and entropy from hidden states, a block of rows at a time in both directions."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from rollout.kernels.backend import Backend
from rollout.sampling.logprobs import logit_scale, report
from rollout.sampling.params import ScoringParams
from rollout.train.fusion import Fusion


def _blocks(hidden: Tensor) -> list[slice]:
    rows = 2048 if hidden.is_cuda else 256
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


class Head(Function):
    """Returns each target's logprob, and each row's entropy or zeros if it is not asked for."""

    @staticmethod
    def forward(
        context: Any,
        backend: Backend,
        params: ScoringParams,
        targets: Tensor,
        hidden: Tensor,
        fusion: Fusion,
        part: Tensor,
    ) -> tuple[Tensor, Tensor]:
        context.backend, context.fusion = backend, fusion
        context.scale = logit_scale(params.temperature)
        context.set_materialize_grads(False)
        weight = fusion.join([part], hidden.dtype)
        logprobs = torch.zeros_like(targets, dtype=torch.float32)
        entropy = torch.zeros_like(logprobs)
        for rows in _blocks(hidden):
            logits = backend.logits(hidden[rows], weight)
            scale = logits.new_full((len(logits),), context.scale)
            result = report(backend, logits, scale, targets[rows], entropy=params.entropy)
            logprobs[rows] = result.logprobs[:, 0]
            if result.entropy is not None:
                entropy[rows] = result.entropy
        context.save_for_backward(targets, hidden, part, entropy)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_logprobs: Tensor | None, of_entropy: Tensor | None) -> Any:
        (targets, hidden, part, entropy), scale = context.saved_tensors, context.scale
        weight = context.fusion.join([part], hidden.dtype)
        of_logprobs = torch.zeros_like(entropy) if of_logprobs is None else of_logprobs
        of_hidden = torch.empty_like(hidden)
        is_trained = context.needs_input_grad[5]
        of_weight = torch.zeros_like(weight, dtype=torch.float32) if is_trained else None
        for rows in _blocks(hidden):
            logits = context.backend.logits(hidden[rows], weight)
            chances = (logits if scale == 1 else logits.mul_(scale)).softmax(1)
            del logits
            spread = None
            if of_entropy is not None:  # The derivative of H by a logit is -p (log p + H).
                spread = torch.special.entr(chances).addcmul_(chances, -entropy[rows, None])
                spread *= scale * of_entropy[rows, None]
            places = targets[rows, None].long()
            chances.scatter_(1, places, chances.gather(1, places) - 1)
            of_logits = torch.empty_like(chances, dtype=hidden.dtype)
            torch.mul(chances, -scale * of_logprobs[rows, None], out=of_logits)
            del chances
            if spread is not None:
                of_logits += spread
            of_hidden[rows] = of_logits @ weight
            if of_weight is not None:
                of_weight += of_logits.T @ hidden[rows]
        return None, None, None, of_hidden, None, of_weight
