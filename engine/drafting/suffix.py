"""N-gram drafts: the tokens that followed the longest suffix of a row when it was last seen.

It reads the row's own prompt and output, and every recent rollout of the same prompt.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

from rollout.engine.drafting.corpus import ORDERS, Corpus, Found
from rollout.engine.drafting.drafter import Tokens
from rollout.engine.scheduling.drafts import DEPTH
from rollout.engine.scheduling.plan import Plan

# A token's kind is 0 for none, 1 if it was given, or from 2 up by how likely it was when drawn.
_GIVEN = 1
_LOGPROB_STEPS = np.log([0.2, 0.5, 0.8, 0.95])
_KINDS = 3 + len(_LOGPROB_STEPS)
# The order that a match has grown to, after each number of right tokens.
_GROWN = np.searchsorted(ORDERS, ORDERS[:, None] + np.arange(DEPTH), "right") - 1
_PRIOR_RATE = np.outer(np.linspace(0.15, 0.75, len(ORDERS)), np.arange(_KINDS) > 0)
_TRIALS_KEPT = 200


class SuffixDrafter:
    """It compares every committed token with the one that it would have drafted. That gives its
    acceptance rate at no cost: for sampling and greedy, by length of match and kind of token."""

    seconds_per_depth = 0.0

    def __init__(self, rows: int, capacity: int = 1 << 21) -> None:
        self._corpus = Corpus(capacity)
        self._scopes = np.zeros(rows, np.int64)
        self._is_greedy = np.zeros(rows, np.int64)
        self._newest = np.zeros(rows, np.int64)  # The serial number of each row's last token.
        self._hits, self._trials = np.zeros((2, 2, len(ORDERS), _KINDS))
        self._runs = np.empty((0, DEPTH), np.int64)

    def follow(self, plan: Plan) -> None:
        for row, sequence, past in plan.new_samples():
            self._scopes[row] = zlib.crc32(sequence.prompt.tobytes())
            self._is_greedy[row], self._newest[row] = sequence.params.temperature == 0, 0
            self._read(row, past[-min(self._corpus.capacity // 2, 1 << 15) :])

    def learn(self, drawn: Tokens, logprobs: NDArray[np.float32]) -> None:
        corpus, (rows, positions, token_ids) = self._corpus, drawn
        tokens = token_ids[rows, positions]
        found = corpus.find(Tokens(rows, positions - 1, token_ids), self._scopes[rows])
        order, slots = _longest(found, corpus.nowhere)
        guess = self._is_greedy[rows], order, corpus.kinds[slots]
        np.add.at(self._trials, guess, 1)
        np.add.at(self._hits, guess, (corpus.tokens[slots] == tokens) & (slots != corpus.nowhere))
        decay = _TRIALS_KEPT / np.maximum(self._trials, _TRIALS_KEPT)
        self._trials *= decay
        self._hits *= decay

        previous = np.where(np.append(False, rows[1:] == rows[:-1]), -1, self._newest[rows])
        kinds = _GIVEN + 1 + np.searchsorted(_LOGPROB_STEPS, logprobs)
        self._newest[rows] = corpus.append(tokens, kinds, previous, found)

    def chances(self, last: Tokens) -> NDArray[np.float64]:
        corpus = self._corpus
        order, slots = _longest(corpus.find(last, self._scopes[last.rows]), corpus.nowhere)
        self._runs = corpus.runs(slots, DEPTH)
        rates = (self._hits + 2 * _PRIOR_RATE) / (self._trials + 2)
        each = rates[self._is_greedy[last.rows, None], _GROWN[order], corpus.kinds[self._runs]]
        chances: NDArray[np.float64] = each.cumprod(1)
        return chances

    def draft(
        self, last: Tokens, counts: NDArray[np.int64], pages: NDArray[np.int32]
    ) -> NDArray[np.int32]:
        return self._corpus.tokens[self._runs[:, : counts.max()]]

    def _read(self, row: int, token_ids: NDArray[np.int32]) -> None:
        """Indexes the token ids that a row arrives with, unless their end is indexed already."""
        corpus, scope, count = self._corpus, self._scopes[row : row + 1], len(token_ids) - 1

        def find(positions: NDArray[np.int64]) -> Found:
            return corpus.find(Tokens(np.zeros_like(positions), positions, token_ids[None]), scope)

        if count and find(np.array([count - 1])).slots[0, -1] == corpus.nowhere:
            previous = np.append(0, np.full(count - 1, -1))
            corpus.append(token_ids[1:], np.full(count, _GIVEN), previous, find(np.arange(count)))


def _longest(found: Found, nowhere: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each context's highest order that has an entry, and that entry's slot."""
    order = ((found.slots != nowhere) * np.arange(len(ORDERS))).argmax(1)
    return order, found.slots[np.arange(len(order)), order]
