"""Checks the masks that a caller scores completions under."""

from collections.abc import Iterable, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rollout.errors import RequestError
from rollout.prompts import Vocabulary
from rollout.sampling.mask import Mask, joined, keeps, mask_of, vocab_size_of

Masks: TypeAlias = Iterable[Sequence[Any] | None]


def checked_masks(
    masks: Masks, completions: list[NDArray[np.int32]], vocabulary: Vocabulary
) -> Mask | None:
    """One mask for all the completions' tokens, end to end."""
    if isinstance(masks, Mask) or not isinstance(masks, Iterable):
        raise RequestError("masks must be a list, with one mask for each completion")
    if len(masks := list(masks)) != len(completions):
        raise RequestError(f"there are {len(completions)} completions but {len(masks)} masks")
    pairs = enumerate(zip(masks, completions, strict=True))
    parts = [_checked(*pair, vocabulary, f"mask {index}") for index, pair in pairs]
    return joined(parts) if any(each is not None for each in masks) else None


def _checked(given: Any, tokens: NDArray[np.int32], vocabulary: Vocabulary, name: str) -> Mask:
    given = [None] * len(tokens) if given is None else given
    if not isinstance(given, Sized) or len(given) != len(tokens):
        raise RequestError(f"{name} must have a position for each of its {len(tokens)} tokens")
    mask: Any = given
    if not isinstance(mask, Mask) or vocab_size_of(mask) != vocabulary.size:
        positions = [None if ids is None else vocabulary.checked_ids(ids, name) for ids in mask]
        if any(ids is not None and len(ids) == 0 for ids in positions):
            raise RequestError(f"{name} keeps no id at some position; None keeps them all")
        mask = mask_of(positions, vocabulary.size)
    if len(outside := np.flatnonzero(~keeps(mask, tokens))):
        at = outside[0]
        raise RequestError(
            f"{name} leaves out its own completion's token {tokens[at]} at index {at}"
        )
    assert isinstance(mask, Mask)
    return mask
