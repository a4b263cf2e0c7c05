"""Logprobs and the rest of a `Report`, a block of rows at a time in both directions."""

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
from rollout.sampling.logprobs import Report, head_logits, logit_scale, report
from rollout.sampling.mask import Mask, apply_mask
from rollout.sampling.params import ScoringParams
from rollout.train.forward_context import as_on_the_engine
from rollout.train.fusion import fuse
from rollout.weights.spec import WeightSpec


@dataclass(frozen=True)
class Scored:
    """Asks for logprobs in place of logits: of `targets`, each after its token in `rows`."""

    rows: NDArray[np.int64]
    targets: NDArray[np.int32]
    params: ScoringParams
    chosen: NDArray[np.int32]  # [targets, ids], or one row for them all.
    mask: Mask | None
    masks_entropy: bool  # If not, the mask applies to the logprobs only.


def _logits(ctx: Any, hidden: Tensor, rows: slice, weight: Tensor) -> Tensor:
    with as_on_the_engine(hidden.device):  # A backward pass may be under autocast too.
        logits = head_logits(ctx.backend, hidden[rows], weight, ctx.cap, ctx.vocab_limit)
    if ctx.mask is not None:
        apply_mask(ctx.mask[rows], logits)
    return logits


def _blocks(hidden: Tensor) -> list[slice]:
    rows = 2048 if hidden.is_cuda else 256
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


def head_report(
    backend: Backend,
    scored: Scored,
    cap: float | None,
    limit: int | None,
    hidden: Tensor,
    spec: WeightSpec,
    head: Tensor,
) -> Report:
    def run(wanted: Scored) -> Report:
        apply: Any = Head.apply
        return Report(*apply(backend, wanted, cap, limit, hidden, spec, head))

    result = run(scored)
    if scored.params.entropy and scored.mask is not None and not scored.masks_entropy:
        return result._replace(entropy=run(replace(scored, mask=None)).entropy)
    return result


class Head(Function):
    """Returns the fields of a `Report`. The entropy is zero if it is not asked for."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: Backend,
        scored: Scored,
        cap: float | None,
        vocab_limit: int | None,
        hidden: Tensor,
        spec: WeightSpec,
        part: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        params, targets = scored.params, upload(scored.targets, hidden.device)
        ctx.backend, ctx.spec = backend, spec
        ctx.mask, ctx.cap, ctx.vocab_limit = scored.mask, cap, vocab_limit
        ctx.scale = logit_scale(params.temperature)
        ctx.set_materialize_grads(False)
        weight = fuse(spec, [part], hidden.dtype)
        chosen = upload(scored.chosen, hidden.device).expand(len(targets), -1)
        ids = targets.new_empty(len(targets), 1 + params.top_logprobs)
        logprobs = ids.new_empty(len(ids), ids.shape[1] + chosen.shape[1], dtype=torch.float32)
        entropy = logprobs.new_zeros(len(ids))
        for rows in _blocks(hidden):
            logits = _logits(ctx, hidden, rows, weight)
            result = report(
                backend, logits, logits.new_full((len(logits),), ctx.scale), targets[rows],
                top=params.top_logprobs, chosen=chosen[rows], entropy=params.entropy,
            )  # fmt: skip
            ids[rows], logprobs[rows] = result.ids, result.logprobs
            if result.entropy is not None:
                entropy[rows] = result.entropy
        ctx.save_for_backward(
            torch.cat((ids, chosen), 1), logprobs.isneginf(), entropy, hidden, part
        )
        return ids, logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: None, of_logprobs: Tensor | None, of_entropy: Tensor | None) -> Any:
        (ids, is_excluded, entropy, hidden, part), scale = ctx.saved_tensors, ctx.scale
        weight = fuse(ctx.spec, [part], hidden.dtype)
        of_logprobs = entropy.new_zeros(ids.shape) if of_logprobs is None else of_logprobs * scale
        of_logprobs.masked_fill_(is_excluded, 0)
        of_hidden = torch.empty_like(hidden)
        is_trained = ctx.needs_input_grad[6]
        of_weight = torch.zeros_like(weight, dtype=torch.float32) if is_trained else None
        for rows in _blocks(hidden):
            logits = _logits(ctx, hidden, rows, weight)
            slopes = None if ctx.cap is None else (1 - (logits / ctx.cap).square_()).clamp_(min=0)
            probs = (logits if scale == 1 else logits.mul_(scale)).softmax(1)
            del logits
            spread = None
            if of_entropy is not None:  # The derivative of H by a logit is -p (log p + H).
                spread = torch.special.entr(probs).addcmul_(probs, -entropy[rows, None])
                spread *= scale * of_entropy[rows, None]
            of_logits = _of_logits(probs, ids[rows].long(), of_logprobs[rows], hidden.dtype)
            del probs
            if spread is not None:
                of_logits += spread
            if slopes is not None:
                of_logits *= slopes
            of_hidden[rows] = of_logits @ weight
            if of_weight is not None:
                of_weight += of_logits.T @ hidden[rows]
        return None, None, None, None, of_hidden, None, of_weight


def _of_logits(probs: Tensor, ids: Tensor, of_logprobs: Tensor, dtype: torch.dtype) -> Tensor:
    """At one of the `ids` two terms may nearly cancel. So they are added in float32, in the memory
    of `probs`, and only then rounded."""
    factor = -of_logprobs.sum(1, keepdim=True)
    rounded = torch.mul(probs, factor, out=torch.empty_like(probs, dtype=dtype))
    probs.scatter_(1, ids, probs.gather(1, ids) * factor).scatter_add_(1, ids, of_logprobs)
    return rounded.scatter_(1, ids, probs.gather(1, ids).to(dtype))
