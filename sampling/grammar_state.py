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

from rollout.sampling.draw import Draw, LogitsRows
from rollout.sampling.grammar import matcher_error
from rollout.sampling.mask import bit_words


class GrammarState:
    def __init__(self, draw: Draw, prompt: NDArray[np.int32]) -> None:
        self.draw, self._length = draw, len(prompt)
        self.spent = draw.thinking.after_prompt(prompt) if draw.thinking else None
        self.matcher: Any = draw.grammar and draw.grammar.start()
        self.has_mask = False  # Whether the matcher has computed the mask for the next token.
        if draw.grammar:
            self._stop_bits = _bits_of(draw.stop_ids, draw.grammar.vocab_size)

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
        thinking = self.draw.thinking
        for length in range(self._length + 1, len(tokens) + 1):
            if (was_answering := self.is_answering) and not self.has_mask:
                self.matcher.compute_bitmask()
            self.spent = thinking.after(self.spent, tokens[:length]) if thinking else None
            if was_answering and self.is_answering:
                self.matcher.consume_token(int(tokens[length - 1]))
            self._length, self.has_mask = length, False

    def finish(self, words: NDArray[np.uint32]) -> None:
        """Makes the matcher's bits this sample's. It stops on its own ids, and only when it may."""
        thinking = self.draw.thinking
        if self.is_answering and thinking and thinking.opening is not None:
            _set_bit(words, thinking.opening, self._length == self.draw.prompt_length)
        if self.is_answering and not self.matcher.is_error() and self.matcher.is_accepting():
            words |= self._stop_bits
        else:
            words &= ~self._stop_bits
        if thinking and not self.is_answering:
            _set_bit(words, thinking.closing, True)


@dataclass(frozen=True)
class Guidance:
    limited: list[int]  # The lines that may draw only some ids,
    bits: NDArray[np.int32]  # and for each of them a bit per id.
    forced: list[tuple[int, int]]  # (line, id)


def guidance(
    guides: Sequence[Any], lines: LogitsRows, which: NDArray[np.int64], vocab_size: int
) -> Guidance:
    """Takes the lines depth by depth, so that each depth's masks are computed side by side."""
    bits = np.empty((len(which), bit_words(vocab_size)), np.uint32)
    limited: list[int] = []
    forced: list[tuple[int, int]] = []
    forks: dict[int, GrammarState] = {}
    depths = lines.depths[which]
    for depth in range(depths.max() + 1):
        at, bound = which[depths == depth], []
        for line, row, position in np.column_stack(
            (at, lines.rows[at], lines.positions[at])
        ).tolist():
            if depth == 1:
                forks[row] = guides[row].fork()
            guide = forks[row] if depth else guides[row]
            guide.read(lines.text[row, :position])
            if (thinking := guide.draw.thinking) and thinking.forces(guide.spent):
                forced.append((line, thinking.closing))
            elif guide.matcher:
                bound.append(guide)
                limited.append(line)
        _fill(bound, bits[len(limited) - len(bound) : len(limited)])
    return Guidance(limited, bits[: len(limited)].view(np.int32), forced)


def grammar_failure(draw: Draw, tokens: NDArray[np.int32]) -> str | None:
    """Why the grammar lets no token follow these, if it does not."""
    if draw.grammar is None:
        return None
    guide = GrammarState(draw, tokens[: draw.prompt_length])
    guide.read(tokens)
    _fill([guide], bits := np.empty((1, bit_words(draw.grammar.vocab_size)), np.uint32))
    if guide.matcher.is_error():
        return f"{draw.grammar.name} could not be followed: {matcher_error(guide.matcher)}"
    if not bits.any():
        return f"{draw.grammar.name} needs a stop id or the opening thinking token within its text"
    return None


def _fill(guides: list[Any], bits: NDArray[np.uint32]) -> None:
    is_answering = np.array([each.is_answering for each in guides], bool)
    bits[~is_answering] = 2**32 - 1
    if matchers := [each.matcher for each in guides if each.is_answering]:
        bits[is_answering] = guides[0].draw.grammar.masks(matchers)
    for guide, words in zip(guides, bits, strict=True):
        guide.has_mask = True
        guide.finish(words)


def _bits_of(ids: Collection[int], vocab_size: int) -> NDArray[np.uint32]:
    is_listed = np.zeros(32 * bit_words(vocab_size), bool)
    is_listed[np.fromiter(ids, np.int64)] = True
    return np.packbits(is_listed, bitorder="little").view(np.uint32)


def _set_bit(words: NDArray[np.uint32], token: int, value: bool) -> None:
    word, bit = divmod(token, 32)
    words[word] = int(words[word]) & ~(1 << bit) | value << bit
