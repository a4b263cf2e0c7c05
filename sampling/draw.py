"""What the sampler is told: how each sample is drawn, and which tokens a step draws."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.sampling.grammar import Grammar
from rollout.sampling.noise import stream_key
from rollout.sampling.params import SamplingParams
from rollout.sampling.thinking import Thinking


@dataclass(frozen=True)
class Draw:
    """How one sample is drawn."""

    params: SamplingParams
    seed: int
    sample_index: int
    stop_ids: frozenset[int]
    prompt_length: int
    thinking: Thinking | None = None
    grammar: Grammar | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()

    @property
    def stream(self) -> int:
        return stream_key(self.seed, self.sample_index)


class LogitsRows(NamedTuple):
    """Row `i` of the logits draws the token at `positions[i]` of row `rows[i]`.

    A row has one line, of depth 0, and straight after it one for each of its drafted tokens.
    """

    rows: NDArray[np.int64]
    positions: NDArray[np.int64]
    depths: NDArray[np.int64]
    text: NDArray[np.int32]  # [every row, places]: the tokens that the host knows, then the drafts.
