"""Follows samples token by token, to say what their grammars and thinking budgets allow next.

llguidance limits the work for each mask, and how much one takes depends on what the matcher has
cached. So every matcher gets the same calls, whatever is drafted or preempted: one mask at each
position, and then that position's token. Drafts go to a copy.
"""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout.sampling.grammar import matcher_error
from rollout.sampling.inputs import LogitsRows, Sample
from rollout.sampling.mask import bit_words


class GrammarState:
    def __init__(self, sample: Sample) -> None:
        self.sample, self._length = sample, len(sample.prompt)
        self.spent = sample.thinking.after_prompt(sample.prompt) if sample.thinking else None
        self.matcher: Any = sample.grammar and sample.grammar.start()
        self.has_mask = False  # Whether the matcher has computed the mask for the next token.
        if sample.grammar:
            self._stop_bits = _bits_of(sample.stop_ids, sample.grammar.vocab_size)

    @property
    def is_answering(self) -> bool:
        """Whether the grammar binds the next token. Reasoning passes it by."""
        return bool(self.matcher) and self.spent is None

    def fork(self) -> "GrammarState":
        forked = copy.copy(self)
        forked.matcher = self.matcher and self.matcher.deep_copy()
        return forked

    def read(self, tokens: NDArray[np.int32]) -> None:
        """Reads on to the end of the sample's tokens. One that does not fit is a lasting error."""
        thinking = self.sample.thinking
        for length in range(self._length + 1, len(tokens) + 1):
            if (was_answering := self.is_answering) and not self.has_mask:
                self.matcher.compute_bitmask()
            self.spent = thinking.after(self.spent, tokens[:length]) if thinking else None
            if was_answering and self.is_answering:
                self.matcher.consume_token(int(tokens[length - 1]))
            self._length, self.has_mask = length, False

    def finish(self, words: NDArray[np.uint32]) -> None:
        """Makes the matcher's bits this sample's. It stops on its own ids, and only when it may."""
        thinking = self.sample.thinking
        if self.is_answering and thinking and thinking.opening is not None:
            _set_bit(words, thinking.opening, self._length == len(self.sample.prompt))
        if self.is_answering and not self.matcher.is_error() and self.matcher.is_accepting():
            words |= self._stop_bits
        else:
            words &= ~self._stop_bits
        if thinking and not self.is_answering:
            _set_bit(words, thinking.closing, True)


@dataclass(frozen=True)
class Constraints:
    limited: list[int]  # The rows of the logits that may draw only some ids,
    bits: NDArray[np.int32]  # and for each of them a bit per id.
    forced: list[tuple[int, int]]  # (row of the logits, id)


def constraints(
    states: Sequence[Any], batch: LogitsRows, which: NDArray[np.int64], vocab_size: int
) -> Constraints:
    """Goes depth by depth, so that the masks of each depth are computed side by side."""
    bits = np.empty((len(which), bit_words(vocab_size)), np.uint32)
    limited: list[int] = []
    forced: list[tuple[int, int]] = []
    forks: dict[int, GrammarState] = {}
    depths = batch.depths[which]
    for depth in range(depths.max() + 1):
        at, bound = which[depths == depth], []
        for index, row, position in np.column_stack(
            (at, batch.rows[at], batch.positions[at])
        ).tolist():
            if depth == 1:
                forks[row] = states[row].fork()
            state = forks[row] if depth else states[row]
            state.read(batch.token_ids[row, :position])
            if (thinking := state.sample.thinking) and thinking.forces(state.spent):
                forced.append((index, thinking.closing))
            elif state.matcher:
                bound.append(state)
                limited.append(index)
        _fill(bound, bits[len(limited) - len(bound) : len(limited)])
    return Constraints(limited, bits[: len(limited)].view(np.int32), forced)


def grammar_failure(sample: Sample, tokens: NDArray[np.int32]) -> str | None:
    """Why the grammar lets no token follow these, if it does not."""
    if sample.grammar is None:
        return None
    state = GrammarState(sample)
    state.read(tokens)
    _fill([state], bits := np.empty((1, bit_words(sample.grammar.vocab_size)), np.uint32))
    if state.matcher.is_error():
        return f"{sample.grammar.name} could not be followed: {matcher_error(state.matcher)}"
    if not bits.any():
        return (
            f"{sample.grammar.name} needs a stop id or the opening thinking token within its text"
        )
    return None


def _fill(states: list[Any], bits: NDArray[np.uint32]) -> None:
    is_answering = np.array([each.is_answering for each in states], bool)
    bits[~is_answering] = 2**32 - 1
    if matchers := [each.matcher for each in states if each.is_answering]:
        bits[is_answering] = states[0].sample.grammar.masks(matchers)
    for state, words in zip(states, bits, strict=True):
        state.has_mask = True
        state.finish(words)


def _bits_of(ids: Collection[int], vocab_size: int) -> NDArray[np.uint32]:
    is_listed = np.zeros(32 * bit_words(vocab_size), bool)
    is_listed[np.fromiter(ids, np.int64)] = True
    return np.packbits(is_listed, bitorder="little").view(np.uint32)


def _set_bit(words: NDArray[np.uint32], token: int, value: bool) -> None:
    word, bit = divmod(token, 32)
    words[word] = int(words[word]) & ~(1 << bit) | value << bit
