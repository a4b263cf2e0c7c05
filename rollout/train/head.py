"""Logprobs and entropy from hidden states, a block of rows at a time in both directions."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from rollout.kernels.backend import Backend
from rollout.kernels.cuda.copies import upload
from rollout.sampling.logprobs import head_logits, logit_scale, report
from rollout.sampling.mask import Mask, apply_mask
from rollout.sampling.params import ScoringParams
from rollout.train.fusion import fuse
from rollout.weights.spec import WeightSpec


@dataclass(frozen=True)
class Scored:
    """Asks for logprobs in place of logits: of `targets`, each after its token in `indices`."""

    indices: NDArray[np.int64]
    targets: NDArray[np.int32]
    params: ScoringParams
    mask: Mask | None
    masks_entropy: bool  # If not, the mask applies to the logprobs only.


def _logits(ctx: Any, hidden: Tensor, rows: slice, weight: Tensor) -> Tensor:
    logits = head_logits(ctx.backend, hidden[rows], weight, ctx.vocab_limit)
    if ctx.mask is not None:
        apply_mask(ctx.mask[rows], logits)
    return logits


def _blocks(hidden: Tensor) -> list[slice]:
    rows = 2048 if hidden.is_cuda else 256
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def logprobs_and_entropy(
    backend: Backend,
    scored: Scored,
    limit: int | None,
    hidden: Tensor,
    spec: WeightSpec,
    head: Tensor,
) -> tuple[Tensor, Tensor]:
    def run(wanted: Scored) -> Any:
        apply: Any = Head.apply
        return apply(backend, wanted, limit, hidden, spec, head)

    logprobs, entropy = run(scored)
    if scored.params.entropy and scored.mask is not None and not scored.masks_entropy:
        entropy = run(replace(scored, mask=None))[1]
    return logprobs, entropy


class Head(Function):
    """Returns each target's logprob, and each row's entropy or zeros if it is not asked for."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        scored: Scored,
        vocab_limit: int | None,
        hidden: Tensor,
        spec: WeightSpec,
        part: Tensor,
    ) -> tuple[Tensor, Tensor]:
        params, targets = scored.params, upload(scored.targets, hidden.device)
        ctx.backend, ctx.spec = backend, spec
        ctx.mask, ctx.vocab_limit = scored.mask, vocab_limit
        ctx.scale = logit_scale(params.temperature)
        ctx.set_materialize_grads(False)
        weight = fuse(spec, [part], hidden.dtype)
        logprobs = torch.zeros_like(targets, dtype=torch.float32)
        entropy = torch.zeros_like(logprobs)
        for rows in _blocks(hidden):
            logits = _logits(ctx, hidden, rows, weight)
            scale = logits.new_full((len(logits),), ctx.scale)
            result = report(backend, logits, scale, targets[rows], entropy=params.entropy)
            logprobs[rows] = result.logprobs[:, 0]
            if result.entropy is not None:
                entropy[rows] = result.entropy
        ctx.save_for_backward(targets, hidden, part, entropy)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_logprobs: Tensor | None, of_entropy: Tensor | None) -> Any:
        (targets, hidden, part, entropy), scale = ctx.saved_tensors, ctx.scale
        weight = fuse(ctx.spec, [part], hidden.dtype)
        of_logprobs = torch.zeros_like(entropy) if of_logprobs is None else of_logprobs
        of_hidden = torch.empty_like(hidden)
        is_trained = ctx.needs_input_grad[5]
        of_weight = torch.zeros_like(weight, dtype=torch.float32) if is_trained else None
        for rows in _blocks(hidden):
            logits = _logits(ctx, hidden, rows, weight)
            probs = (logits if scale == 1 else logits.mul_(scale)).softmax(1)
            del logits
            spread = None
            if of_entropy is not None:  # The derivative of H by a logit is -p (log p + H).
                spread = torch.special.entr(probs).addcmul_(probs, -entropy[rows, None])
                spread *= scale * of_entropy[rows, None]
            indices = targets[rows, None].long()
            probs.scatter_(1, indices, probs.gather(1, indices) - 1)
            of_logits = torch.empty_like(probs, dtype=hidden.dtype)
            torch.mul(probs, -scale * of_logprobs[rows, None], out=of_logits)
            del probs
            if spread is not None:
                of_logits += spread
            of_hidden[rows] = of_logits @ weight
            if of_weight is not None:
                of_weight += of_logits.T @ hidden[rows]
        return None, None, None, of_hidden, None, of_weight
