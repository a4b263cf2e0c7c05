"""A replica's sequences: makes them from the pool's work, and reports their output in pieces."""

from collections.abc import Callable, Iterable

from rollout.chat.template import ChatOptions
from rollout.engine.core import Core
from rollout.engine.sequence import Ending, Output, Sequence
from rollout.errors import RequestError
from rollout.inputs import InputProcessor
from rollout.pool.messages import Breakdown, Event, Piece, Work
from rollout.sampling.params import ScoringParams


class Reporter:
    """All but `sequences_for` runs on the engine's thread."""

    def __init__(self, inputs: InputProcessor, post: Callable[[Event], None]) -> None:
        self._inputs, self._post = inputs, post
        self._by_key: dict[int, Sequence] = {}
        self._keys: dict[Sequence, int] = {}

    def sequences_for(self, work: list[Work]) -> dict[int, Sequence]:
        sequences: dict[int, Sequence] = {}
        checked: dict[tuple[int, int], Sequence] = {}
        for each in work:
            try:
                sequences[each.key] = self._sequence(each, checked)
            except RequestError as error:  # Its settings have changed since they were checked.
                self._post(Piece(each.key, Output(), None, Ending("error", error=str(error))))
        return sequences

    def add(self, sequences: dict[int, Sequence]) -> None:
        self._by_key |= sequences
        self._keys |= {sequence: key for key, sequence in sequences.items()}

    def abort(self, core: Core, keys: list[int]) -> None:
        core.abort(self._unfinished(keys))

    def stream(self, core: Core, keys: list[int]) -> None:
        core.stream(self._unfinished(keys))

    def flush(self, core: Core) -> None:
        for sequence in self._keys:
            if sequence.completion is None:  # Scoring starts again on new weights.
                core.scheduler.flush(sequence)
                self.progressed(sequence)

    def progressed(self, sequence: Sequence) -> None:
        if len(news := sequence.output.take_news()) or sequence.ending:
            key, clock = self._keys[sequence], sequence.clock if sequence.ending else None
            self._post(Piece(key, news, sequence.cached_tokens, sequence.ending, clock))

    def ended(self, sequence: Sequence) -> None:
        self.progressed(sequence)
        del self._by_key[self._keys.pop(sequence)]

    def failed(self, sequence: Sequence, error: BaseException) -> None:
        """A step has failed. After a CUDA error or a dead rank, so would every later one."""
        self._post(Breakdown(str(error)))

    def _sequence(self, work: Work, checked: dict[tuple[int, int], Sequence]) -> Sequence:
        inputs, chat = self._inputs, ChatOptions()
        if isinstance(work.params, ScoringParams):
            (sequence,) = inputs.scorings([work.prompt], [work.completion], work.params, chat, self)
            sequence.is_awaited = False  # It waits out a broken transfer, which the pool mends.
            return sequence
        if (group := (id(work.prompt), id(work.params))) not in checked:
            (checked[group],) = inputs.check([work.prompt], work.params, chat)
        sequence = inputs.sample(checked[group], work.seed, work.sample_index, self, awaited=False)
        sequence.max_tokens, sequence.is_streamed = work.max_tokens, work.is_streamed
        sequence.output, sequence.rank = work.output, work.rank
        sequence.output.take_news()  # The pool has these.
        if sequence.stop_strings:
            for token in sequence.output["token_ids"].tolist():
                sequence.stop_strings.add(token)
        return sequence

    def _unfinished(self, keys: Iterable[int]) -> list[Sequence]:
        return [self._by_key[key] for key in keys if key in self._by_key]
