"""What the sampler is told: how each sample is drawn, and which tokens a step draws."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rollout.sampling.grammar import Grammar
from rollout.sampling.params import SamplingParams
from rollout.sampling.thinking import Thinking


class Sample(Protocol):
    """What the sampler reads of the engine's `Sequence`."""

    prompt: NDArray[np.int32]
    params: SamplingParams
    seed: int
    sample_index: int
    stop_ids: frozenset[int]
    logit_bias: tuple[tuple[int, float], ...]
    thinking: Thinking | None
    grammar: Grammar | None


class LogitsRows(NamedTuple):
    """Row `i` of the logits draws the token at `positions[i]` of the batch's row `rows[i]`.

    Each row of the batch has one, of depth 0, and straight after it one for each drafted token.
    """

    rows: NDArray[np.int64]
    positions: NDArray[np.int64]
    depths: NDArray[np.int64]
    token_ids: NDArray[np.int32]  # [every row, positions]: those the host knows, then the drafts.
    # If the device has the drafts: a sampler state for each, which it sets before every draw.
    states: NDArray[np.int64] | None = None
