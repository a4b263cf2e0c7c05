"""Scores completions on an aligned model."""

from collections.abc import Iterable
from typing import Any, Literal, overload

import numpy as np
import torch
from torch import Tensor, nn

from rollout.errors import ModelError, RequestError
from rollout.kernels.layout import unroll
from rollout.prompts import Prompt, Vocabulary, as_batch
from rollout.sampling.params import ScoringParams
from rollout.train.alignment import causal_lm_in
from rollout.train.experts import checked_experts
from rollout.train.forwards import MARK
from rollout.train.fusion import check_adapters
from rollout.train.head import Scored
from rollout.train.masks import Masks, checked_masks

Ids = Iterable[Prompt] | Prompt


@overload
def logprob(
    model: nn.Module,
    prompts: Ids,
    completions: Ids,
    *,
    temperature: float = 1.0,
    masks: Masks | None = None,
    experts: Iterable[Any] | None = None,
    entropy: Literal[False] = False,
) -> list[Tensor]: ...


@overload
def logprob(
    model: nn.Module,
    prompts: Ids,
    completions: Ids,
    *,
    temperature: float = 1.0,
    masks: Masks | None = None,
    experts: Iterable[Any] | None = None,
    entropy: Literal[True],
) -> tuple[list[Tensor], list[Tensor]]: ...


def logprob(
    model: nn.Module,
    prompts: Ids,
    completions: Ids,
    *,
    temperature: float = 1.0,
    masks: Masks | None = None,
    experts: Iterable[Any] | None = None,
    entropy: bool = False,
) -> list[Tensor] | tuple[list[Tensor], list[Tensor]]:
    """Returns one float32 tensor per completion: its tokens' logprobs, with the sampler's bits.

    All the sequences go through one forward pass, packed without padding.

    Args:
        model: An aligned model, with any wrapper such as DDP still around it.
        prompts, completions: Token ids.
        masks: For each completion, the ids that its softmax is taken over: its `Rollout.mask`, or
            for each token some ids or None, or None. With a rollout's mask the result is its
            `filtered` logprobs.
        experts: Each completion's `Rollout.experts`. Its tokens go to those, whatever the router
            now prefers, with the routing weights that it now gives them.
        entropy: Returns (logprobs, entropies) instead. Both have gradients.
    """
    params = ScoringParams(temperature=temperature, entropy=entropy)
    logprobs, entropies = score(model, prompts, completions, params, masks, experts)
    return (logprobs, entropies) if entropy else logprobs


def score(
    model: nn.Module,
    prompts: Ids,
    completions: Ids,
    params: ScoringParams,
    masks: Masks | None,
    experts: Iterable[Any] | None = None,
    *,
    masks_entropy: bool = True,
) -> tuple[list[Tensor], list[Tensor]]:
    """Logprobs and entropies. Without `masks_entropy` those are over the whole vocabulary."""
    root = causal_lm_in(model)
    if MARK not in vars(root):
        raise ModelError("the model is not aligned: call train.align(model) first")
    check_adapters(model)  # One may have been added since.
    decoder = getattr(root, MARK).arithmetic.model
    vocabulary = Vocabulary(decoder.vocab_size, None)
    pairs = _checked_pairs(prompts, completions, vocabulary)
    mask = None if masks is None else checked_masks(masks, [each for _, each in pairs], vocabulary)
    if not pairs:
        return [], []

    # No logit is wanted after a completion's last token, so that token is left out.
    inputs = [np.concatenate((prompt, completion[:-1])) for prompt, completion in pairs]
    lengths, counts = np.array([len(each) for each in inputs]), [len(each) for _, each in pairs]
    sequence, nth = unroll(np.array(counts))
    targets = np.concatenate([completion for _, completion in pairs])
    indices = (np.cumsum(lengths) - counts)[sequence] + nth
    scored = Scored(indices, targets, params, mask, masks_entropy)
    device = next(root.parameters()).device
    logprobs, entropies = model(
        input_ids=torch.from_numpy(np.concatenate(inputs)[None]).to(device, torch.int64),
        position_ids=torch.from_numpy(unroll(lengths)[1][None]),
        scored=scored,
        experts=None if experts is None else checked_experts(experts, lengths.tolist(), decoder),
    )
    return list(logprobs.split(counts)), list(entropies.split(counts))


def _checked_pairs(prompts: Ids, completions: Ids, vocabulary: Vocabulary) -> list[tuple[Any, Any]]:
    heads, tails = as_batch(prompts, "prompts"), as_batch(completions, "completions")
    if len(heads) != len(tails):
        raise RequestError(f"there are {len(heads)} prompts but {len(tails)} completions")
    pairs = []
    for index, (head, tail) in enumerate(zip(heads, tails, strict=True)):
        prompt = vocabulary.checked_ids(head, f"prompt {index}")
        if len(prompt) == 0:
            raise RequestError(f"prompt {index} is empty; it needs at least one token")
        pairs.append((prompt, vocabulary.checked_ids(tail, f"completion {index}")))
    return pairs
