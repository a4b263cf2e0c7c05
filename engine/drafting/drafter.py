"""The interface of a drafter whose drafts pass through the host."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rollout.engine.scheduling.plan import Plan


class Tokens(NamedTuple):
    """The token at `positions[i]` of row `rows[i]`, for each `i`."""

    rows: NDArray[np.int64]
    positions: NDArray[np.int64]
    token_ids: NDArray[np.int32]  # [every row, positions]


class Drafter(Protocol):
    """A draft token is accepted only if the sampler draws that very token, so no drafter can change
    the output."""

    @property
    def seconds_per_depth(self) -> float:
        """What `draft` takes for each token of its longest draft."""

    def follow(self, plan: Plan) -> None:
        """Sees each step as it is launched."""

    def learn(self, drawn: Tokens, logprobs: NDArray[np.float32]) -> None:
        """Sees every token that is committed. A row's come together and in order."""

    def chances(self, last: Tokens) -> NDArray[np.float64]:
        """[rows, DEPTH]: how likely a draft after these tokens is accepted up to each depth.

        It is asked before most steps, so it must be quick.
        """

    def draft(
        self, last: Tokens, counts: NDArray[np.int64], pages: NDArray[np.int32]
    ) -> NDArray[np.int32]:
        """[rows, the largest count]: drafts for the tokens that `chances` was last given.

        `pages` is the block table, which has room for each row's count.
        """
