"""Scores completions on an aligned model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rollout import checks
from rollout.engine.models.layers import Decoder
from rollout.errors import ModelError, RequestError
from rollout.inputs import (
    ChosenIds,
    check_reports,
    checked_ids_by_position,
    require_head,
    split_chosen_ids,
)
from rollout.kernels.cuda.copies import upload
from rollout.kernels.tree import PrefixTree
from rollout.prompts import Prompt, Vocabulary, as_batch
from rollout.sampling.logprobs import Report, joined_ids
from rollout.sampling.params import ScoringParams
from rollout.train.alignment import aligned_parts
from rollout.train.experts import checked_experts
from rollout.train.forwards import MARK
from rollout.train.fusion import check_adapters
from rollout.train.head import Scored
from rollout.train.masks import Masks, checked_masks

Ids = Iterable[Prompt] | Prompt


@dataclass(frozen=True, kw_only=True, eq=False)
class Outputs:
    """For each completion, a tensor with a row for each of its tokens. All but `logprobs` are None
    unless they are asked for. They have the bits of the engine's `Score`, and gradients.

    Attributes:
        top_ids, top_logprobs: [tokens, k], likeliest first.
        chosen_logprobs: [tokens, ids], of the `logprob_token_ids` in their order.
        hidden_states: [tokens, hidden], after the last norm, at the position before each token.
    """

    logprobs: list[Tensor]
    entropy: list[Tensor] | None = None
    top_ids: list[Tensor] | None = None
    top_logprobs: list[Tensor] | None = None
    chosen_logprobs: list[Tensor] | None = None
    hidden_states: list[Tensor] | None = None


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

    All the sequences go through one forward pass, which computes each shared prefix once.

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
    outputs = score(model, prompts, completions, params, masks=masks, experts=experts)
    return outputs.logprobs if outputs.entropy is None else (outputs.logprobs, outputs.entropy)


def forward(
    model: nn.Module,
    prompts: Ids,
    completions: Ids,
    *,
    temperature: float = 1.0,
    masks: Masks | None = None,
    experts: Iterable[Any] | None = None,
    entropy: bool = False,
    top_logprobs: int = 0,
    logprob_token_ids: ChosenIds = (),
    hidden_states: bool = False,
) -> Outputs:
    """`logprob` with more to report, in the same one pass. The logits are never held whole.

    Args:
        top_logprobs: Also reports this many likeliest ids at each position.
        logprob_token_ids: Also reports these ids' logprobs: one list for every position, or for
            each completion an array of [tokens, ids], such as a teacher's `top_ids`.
        hidden_states: Also reports what each token was predicted from, for a value head.
    """
    everywhere, by_position = split_chosen_ids(logprob_token_ids)
    params = ScoringParams(
        temperature=temperature,
        entropy=entropy,
        top_logprobs=top_logprobs,
        logprob_token_ids=everywhere,
    )
    return score(
        model, prompts, completions, params, masks=masks, experts=experts, by_position=by_position,
        hidden_states=checks.flag("hidden_states", hidden_states),
    )  # fmt: skip


def value(model: nn.Module, prompts: Ids, completions: Ids) -> tuple[list[Tensor], Tensor]:
    """Returns an aligned reward or value model's `Value`s, with the engine's bits and gradients.

    They come as each completion's `values`, and one tensor of all their rewards.
    """
    vocabulary = Vocabulary(_aligned_decoder(model, wants_scalar=True).vocab_size, None)
    heads, tails = _checked_pairs(prompts, completions, vocabulary)
    if not tails:
        return [], torch.empty(0)
    inputs = [np.append(head, tail) for head, tail in zip(heads, tails, strict=True)]
    tree, arguments = _as_tree(model, inputs, None)
    rows = [path[len(head) - 1 :] for path, head in zip(tree.paths, heads, strict=True)]
    outputs = model(**arguments, rows=np.concatenate(rows)).split([len(each) for each in rows])
    return [each[:-1] for each in outputs], torch.stack([each[-1] for each in outputs])


def score(
    model: nn.Module,
    prompts: Ids,
    completions: Ids,
    params: ScoringParams,
    *,
    masks: Masks | None = None,
    masks_entropy: bool = True,  # If not, the entropy is over the whole vocabulary.
    experts: Iterable[Any] | None = None,
    by_position: list[Any] | None = None,
    hidden_states: bool = False,
) -> Outputs:
    decoder = _aligned_decoder(model, wants_scalar=False)
    vocabulary = Vocabulary(decoder.vocab_size, None)
    heads, tails = _checked_pairs(prompts, completions, vocabulary)
    check_reports(params, vocabulary)
    mask = None if masks is None else checked_masks(masks, tails, vocabulary)
    counts, top = [len(each) for each in tails], params.top_logprobs
    chosen: NDArray[np.int32] = np.array([params.logprob_token_ids], np.int32)
    widths = [chosen.size] * len(tails)
    if by_position is not None:
        tables = checked_ids_by_position(by_position, counts, vocabulary)
        chosen, widths = joined_ids(tables), [each.shape[1] for each in tables]

    report, hidden = Report(torch.empty(0, 1), torch.empty(0, 1), torch.empty(0)), torch.empty(0)
    places: Tensor | slice = slice(None)
    if tails:
        # No logit is wanted after a completion's last token, so that token is left out.
        inputs = [np.append(head, tail[:-1]) for head, tail in zip(heads, tails, strict=True)]
        tree, arguments = _as_tree(model, inputs, experts)
        rows = np.concatenate([p[len(p) - n :] for p, n in zip(tree.paths, counts, strict=True)])
        targets = np.concatenate(tails)
        if mask is None and by_position is None:  # Then equal tokens after one row are scored once.
            pairs, inverse = np.unique(rows * vocabulary.size + targets, return_inverse=True)
            rows, targets = pairs // vocabulary.size, (pairs % vocabulary.size).astype(np.int32)
            places = upload(inverse, arguments["input_ids"].device)
        scored = Scored(rows, targets, params, chosen, mask, masks_entropy)
        report, hidden = model(**arguments, scored=scored)

    def each(values: Tensor) -> list[Tensor]:
        return list(values[places].split(counts))

    of_chosen = None
    if by_position is not None or params.logprob_token_ids:
        padded = each(report.logprobs[:, 1 + top :])
        of_chosen = [values[:, :width] for values, width in zip(padded, widths, strict=True)]
    return Outputs(
        logprobs=each(report.logprobs[:, 0].contiguous()),
        entropy=each(report.entropy) if params.entropy else None,
        top_ids=each(report.ids[:, 1:].long()) if top else None,
        top_logprobs=each(report.logprobs[:, 1 : 1 + top]) if top else None,
        chosen_logprobs=of_chosen,
        hidden_states=each(hidden) if hidden_states else None,
    )


def _aligned_decoder(model: nn.Module, *, wants_scalar: bool) -> Decoder:
    if MARK not in vars(root := aligned_parts(model)[0]):
        raise ModelError("the model is not aligned: call train.align(model) first")
    check_adapters(model)  # One may have been added since.
    decoder: Decoder = getattr(root, MARK).arithmetic.model
    require_head(decoder.has_scalar_head, wants_scalar=wants_scalar, owner="train")
    return decoder


def _as_tree(
    model: nn.Module, inputs: list[NDArray[np.int32]], experts: Iterable[Any] | None
) -> tuple[PrefixTree, dict[str, Any]]:
    """With the arguments that run the model on it. Tokens that go to other experts differ."""
    root, columns = aligned_parts(model)[0], [each[:, None] for each in inputs]
    decoder = getattr(root, MARK).arithmetic.model
    if experts is not None:
        routes = checked_experts(experts, [len(each) for each in inputs], decoder)
        columns = [np.hstack(pair) for pair in zip(columns, routes, strict=True)]
    tree = PrefixTree.shared(columns)
    by_row, device = tree.by_row(columns), next(root.parameters()).device
    ids = torch.from_numpy(by_row[None, :, 0].astype(np.int64)).to(device)
    arguments = {"input_ids": ids, "tree": tree}
    if experts is not None:
        arguments["experts"] = np.stack(np.split(by_row[:, 1:], len(decoder.moe_layers), 1))
    return tree, arguments


def _checked_pairs(
    prompts: Ids, completions: Ids, vocabulary: Vocabulary
) -> tuple[list[NDArray[np.int32]], list[NDArray[np.int32]]]:
    heads, tails = as_batch(prompts, "prompts"), as_batch(completions, "completions")
    if len(heads) != len(tails):
        raise RequestError(f"there are {len(heads)} prompts but {len(tails)} completions")
    heads = [vocabulary.checked_ids(each, f"prompt {at}") for at, each in enumerate(heads)]
    if empty := [index for index, each in enumerate(heads) if len(each) == 0]:
        raise RequestError(f"prompt {empty[0]} is empty; it needs at least one token")
    return heads, [vocabulary.checked_ids(x, f"completion {at}") for at, x in enumerate(tails)]
