"""What the engine returns, and the padded form that a trainer wants."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollout import checks
from rollout.engine.sequence import FinishReason
from rollout.sampling.mask import Mask


def _same_fields(first: Any, second: object) -> bool:
    """A dataclass's own `==` cannot compare arrays."""
    names = [each.name for each in fields(first) if each.compare]
    if type(second) is not type(first):
        return False
    pairs = ((getattr(first, name), getattr(second, name)) for name in names)
    return all(
        np.array_equal(a, b) if np.ndarray in (type(a), type(b)) else a == b for a, b in pairs
    )


@dataclass(frozen=True, kw_only=True)
class Timing:
    """Seconds from a sample's submission until it first ran, had its first token, and ended."""

    queued: float = 0.0
    first_token: float = 0.0
    total: float = 0.0
    preemptions: int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class Rollout:
    """One sample of one prompt.

    Attributes:
        token_ids, logprobs, versions: Per generated token: its id, its float32 logprob, and the
            version of the weights that drew it. A stopping token is included.
        text: `token_ids` decoded without special tokens, or None if there is no tokenizer.
        stop_reason: The id or string that stopped the rollout, if one did.
        error: The cause, if `finish_reason` is "error".
        cached_tokens: How many prompt tokens came from the prefix cache. `==` ignores it.
        timing: How long it took. `==` ignores that too.
        top_ids, top_logprobs: [tokens, k], likeliest first. These and the rest are None unless the
            settings ask for them.
        chosen_logprobs: [tokens, ids], of the `logprob_token_ids` in their order.
        mask: The ids that could have been drawn at each position.
        forced: Per token, whether the `thinking_budget` forced it.
        experts: [tokens, mixtures, experts per token], for the prompt and all but the last token.
        adapter_versions: Per token, the version of the adapter that drew it.
    """

    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    versions: list[int]
    text: str | None
    finish_reason: FinishReason
    stop_reason: int | str | None
    error: str | None
    prompt_index: int
    sample_index: int
    seed: int
    cached_tokens: int = field(compare=False)
    top_ids: NDArray[np.int32] | None = None
    top_logprobs: NDArray[np.float32] | None = None
    chosen_logprobs: NDArray[np.float32] | None = None
    mask: Mask | None = None
    forced: list[bool] | None = None
    experts: NDArray[np.integer[Any]] | None = None
    adapter_versions: list[int] | None = None
    timing: Timing = field(default_factory=Timing, compare=False, repr=False)

    __eq__ = _same_fields


@dataclass(frozen=True, kw_only=True, eq=False)
class Score:
    """One completion's logprobs, all from one version of the weights. Entry `i` is token `i`'s."""

    logprobs: list[float]
    version: int
    top_ids: NDArray[np.int32] | None = None
    top_logprobs: NDArray[np.float32] | None = None
    chosen_logprobs: NDArray[np.float32] | None = None
    entropy: list[float] | None = None
    adapter_version: int | None = None

    __eq__ = _same_fields


@dataclass(frozen=True, kw_only=True)
class Value:
    """What a reward or value model makes of one completion, all from one version of the weights.

    Attributes:
        values: Entry `i` is the head's float32 output just before token `i`, as PPO takes it.
        reward: Its output after the last token.
    """

    values: list[float]
    reward: float
    version: int
    adapter_version: int | None = None


@dataclass(frozen=True, kw_only=True)
class Delta:
    """The tokens that one sample has gained. Its last delta has a `finish_reason`."""

    sample_index: int
    token_ids: list[int]
    logprobs: list[float]
    versions: list[int]
    text: str | None
    finish_reason: FinishReason | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """Tensors of shape [rollouts, longest]: each row is a prompt, its completion, then padding.
    A conversation's completion is all its sampled tokens.

    All are aligned with `input_ids`, so `logprobs[:, t]` belongs with a model's `logits[:, t - 1]`.
    Outside `completion_mask`, `logprobs` is 0 and `versions` is -1. `forced_mask` marks the tokens
    that a `thinking_budget` forced, which the policy did not choose.
    """

    input_ids: Tensor
    attention_mask: Tensor
    completion_mask: Tensor
    forced_mask: Tensor
    logprobs: Tensor
    versions: Tensor

    def to(self, device: torch.device | str) -> "Batch":
        return Batch(**{name: tensor.to(device) for name, tensor in vars(self).items()})


class Episode(Protocol):
    """A `Conversation`."""

    token_ids: list[int]
    loss_mask: list[bool]
    logprobs: list[float]
    versions: list[int]


def to_batch(rollouts: Iterable[Rollout | Episode], pad_id: int) -> Batch:
    """Pads rollouts or conversations on the right, into CPU tensors."""
    pad_id = checks.integer("pad_id", pad_id)
    rows: list[Any] = list(rollouts)
    prompts: list[list[int]] = [
        [] if hasattr(each, "loss_mask") else each.prompt_ids for each in rows
    ]
    lengths = [len(a) + len(b.token_ids) for a, b in zip(prompts, rows, strict=True)]
    shape = (len(rows), max(lengths, default=0))
    ids, versions = np.full(shape, pad_id, np.int64), np.full(shape, -1, np.int64)
    attended, completed = np.zeros(shape, np.int64), np.zeros(shape, bool)
    logprobs, forced = np.zeros(shape, np.float32), np.zeros(shape, bool)
    for row, (prompt, each) in enumerate(zip(prompts, rows, strict=True)):
        own = slice(len(prompt), lengths[row])
        ids[row, : own.stop], attended[row, : own.stop] = prompt + each.token_ids, 1
        logprobs[row, own], versions[row, own] = each.logprobs, each.versions
        if hasattr(each, "loss_mask"):  # What was sampled is either in the loss or forced.
            completed[row, own] = np.array(each.loss_mask) | (np.array(each.versions) != -1)
            forced[row, own] = completed[row, own] & ~np.array(each.loss_mask)
        else:
            completed[row, own], forced[row, own] = True, each.forced or False
    return Batch(
        input_ids=torch.from_numpy(ids),
        attention_mask=torch.from_numpy(attended),
        completion_mask=torch.from_numpy(completed),
        forced_mask=torch.from_numpy(forced),
        logprobs=torch.from_numpy(logprobs),
        versions=torch.from_numpy(versions),
    )
