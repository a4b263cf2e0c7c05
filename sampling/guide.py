"""Follows samples token by token, to say what their grammars and thinking budgets allow next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollout.sampling.draw import Draw, Lines
from rollout.sampling.mask import bit_words


class _Place(NamedTuple):
    length: int  # Tokens read, with the prompt's.
    matched: int  # Tokens that the matcher has taken. Those of the reasoning pass it by.
    spent: int | None  # The state of the `Thinking`.


class Guide:
    def __init__(self, draw: Draw, prompt: NDArray[np.int32]) -> None:
        self.draw = draw
        self.matcher: Any = draw.grammar and draw.grammar.start()
        self.place = _Place(
            len(prompt), 0, draw.thinking.after_prompt(prompt) if draw.thinking else None
        )

    def read(self, text: NDArray[np.int32], length: int) -> None:
        """Reads on to the end of `text[:length]`."""
        (start, matched, spent), thinking, grammar = (
            self.place,
            self.draw.thinking,
            self.draw.grammar,
        )
        for token in text[start:length].tolist():
            before, spent = spent, thinking.after(spent, token) if thinking else None
            # A token that does not fit is a draft that cannot be accepted, or the sample's last.
            if grammar and before is spent is None and token != grammar.end_id:
                matched += self.matcher.try_consume_tokens([token])
        self.place = _Place(length, matched, spent)

    def rewind(self, place: _Place) -> None:
        if taken := self.place.matched - place.matched:
            self.matcher.rollback(taken)
        self.place = place

    def finish(self, words: NDArray[np.uint32]) -> None:
        """Makes the matcher's bits this sample's. It stops on its own ids, and only when it may."""
        draw, is_answering = self.draw, self.place.spent is None
        assert draw.grammar is not None
        may_stop = is_answering and not self.matcher.is_error() and self.matcher.is_accepting()
        if is_answering:
            _set_bit(words, draw.grammar.end_id, False)
        if is_answering and draw.thinking and draw.thinking.opening is not None:
            _set_bit(words, draw.thinking.opening, self.place.length == draw.prompt_length)
        for token in draw.stop_ids:
            is_closing = not is_answering and draw.thinking and token == draw.thinking.closing
            _set_bit(words, token, may_stop or bool(is_closing))


@dataclass(frozen=True)
class Guidance:
    limited: list[int]  # The lines that may draw only some ids,
    bits: NDArray[np.int32]  # and for each of them a bit per id.
    forced: list[tuple[int, int]]  # (line, id)


def guidance(
    guides: Sequence[Any], lines: Lines, which: NDArray[np.int64], vocab_size: int
) -> Guidance:
    """Takes the lines depth by depth, so that each depth's masks are computed side by side."""
    bits = np.empty((len(which), bit_words(vocab_size)), np.int32)
    limited: list[int] = []
    forced: list[tuple[int, int]] = []
    certain: dict[Guide, _Place] = {}
    depths = lines.depths[which]
    for depth in range(depths.max() + 1):
        at, bound = which[depths == depth], []
        for line, row, position in np.column_stack(
            (at, lines.rows[at], lines.positions[at])
        ).tolist():
            guide = guides[row]
            guide.read(lines.text[row], position)
            certain.setdefault(guide, guide.place)
            if (thinking := guide.draw.thinking) and thinking.forces(guide.place.spent):
                forced.append((line, thinking.closing))
            elif guide.matcher:
                bound.append((guide, len(limited)))
                limited.append(line)
        _fill(bound, bits)
    for guide, place in certain.items():
        guide.rewind(place)
    return Guidance(limited, bits[: len(limited)], forced)


def _fill(bound: list[tuple[Any, int]], bits: NDArray[np.int32]) -> None:
    bits[[nth for guide, nth in bound if guide.place.spent is not None]] = -1
    if answering := [(guide.matcher, nth) for guide, nth in bound if guide.place.spent is None]:
        bound[0][0].draw.grammar.allow(answering, bits)
    for guide, nth in bound:
        guide.finish(bits[nth].view(np.uint32))


def _set_bit(words: NDArray[np.uint32], token: int, value: bool) -> None:
    word, bit = divmod(token, 32)
    words[word] = int(words[word]) & ~(1 << bit) | value << bit
