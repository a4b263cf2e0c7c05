"""Finds the sequences in a batch as transformers takes one: padded on either side, or packed."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from rollout.errors import RequestError
from rollout.kernels.layout import unroll


def find_sequences(
    shape: tuple[int, int], attention_mask: Tensor | None, position_ids: Tensor | None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the flat indices of the real tokens, and the lengths of the sequences they form.

    A sequence starts at a row's first real token, and wherever `position_ids` is 0.
    """
    real = np.ones(shape, bool)
    if attention_mask is not None:
        if not isinstance(attention_mask, Tensor) or attention_mask.shape != shape:
            raise RequestError(f"an aligned model's attention_mask must have the shape {shape}")
        real = attention_mask.bool().cpu().numpy()
    if not real.any():
        raise RequestError("the batch has no token that is not padding")
    if position_ids is None:
        positions = (real.cumsum(1) - 1)[real]
    elif position_ids.shape in (shape, (1, shape[1])):
        positions = position_ids.expand(shape).cpu().numpy()[real]
    else:
        raise RequestError(f"an aligned model's position_ids must have the shape {shape}")

    starts_row = (real.cumsum(1) == 1)[real]
    lengths = np.diff(np.flatnonzero(starts_row | (positions == 0)), append=len(positions))
    if not np.array_equal(positions, unroll(lengths)[1]):
        raise RequestError(
            "position_ids must count each sequence's tokens from 0, as the sampler did; "
            "leave them out for a padded batch"
        )
    return np.flatnonzero(real), lengths
