"""Recognises a prompt as the next turn of an episode, and keeps that episode's pages meanwhile.

When episodes outgrow the pool, taking turns in order of arrival evicts every context just before it
is needed again. So a turn ranks as old as its episode: the oldest episodes stay resident and run
well, and the others wait. An episode's prompts only grow, so it ends, and nothing starves.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass

from rollout.engine.cache.manager import CacheManager, Remains
from rollout.engine.sequence import Rank, Sequence

_REMEMBERED = 4096
_SIBLINGS = 32  # Ended turns under one key.
_REWRITTEN = 8  # A template may change so many of a prompt's last tokens in the next turn.
_TOKENS_PER_STEP = 1024  # To hold a pool of so many for a step costs what refilling it does.


@dataclass(eq=False)
class _Turn:
    """One that has ended."""

    rank: Rank
    step: int
    generation: int  # Of the cache, which an update or a sleep empties.
    prompt_length: int
    tail: tuple[slice, bytes]  # What is to come again of its prompt, past the last full tile.
    keys: set[bytes]
    pages: list[list[int]]  # Held for the next turn, or none.


class Episodes:
    """Time is counted in steps, so an idle engine waits for nothing."""

    def __init__(self, cache: CacheManager, page_size: int, rows: int) -> None:
        self._cache, self._size = cache, page_size
        self._ended: OrderedDict[_Turn, None] = OrderedDict()
        self._by_key: dict[bytes, deque[_Turn]] = {}
        self._awaited: dict[_Turn, None] = {}  # They hold pages, and their next turn has not come.
        self._queued: dict[Sequence, _Turn] = {}  # They hold pages for these.
        self._delays: deque[int] = deque(maxlen=64)
        self._last: tuple[object, bytes, list[bytes]] = None, b"", []  # Siblings share its keys.
        self._generation = 0
        self._patience = 0  # The steps for which pages are held.
        self._most_unanswered = self._unanswered = 2 * rows

    @property
    def are_running(self) -> bool:
        """Whether any of the latest sequences to end had a next turn."""
        return self._unanswered < self._most_unanswered

    def holds_pages_for(self, sequence: Sequence) -> bool:
        return sequence in self._queued

    def end(self, sequence: Sequence, remains: Remains, step: int) -> None:
        """Takes over the pages of a turn that has ended."""
        prompt, kept = sequence.prompt, len(sequence.prompt) - _REWRITTEN
        self._unanswered += 1
        if not 0 < kept // self._size <= len(remains.keys):
            self._cache.release(remains.pages)
            return
        tail = slice(kept // self._size * self._size, kept)
        keys = {remains.keys[-1], remains.keys[kept // self._size - 1]}
        turn = _Turn(
            sequence.rank, step, self._generation, len(prompt), (tail, prompt[tail].tobytes()),
            keys, remains.pages,
        )  # fmt: skip
        self._ended[turn] = self._awaited[turn] = None
        for key in keys:
            self._by_key.setdefault(key, deque(maxlen=_SIBLINGS)).appendleft(turn)
        if not self.are_running:
            self._release(turn)
        if len(self._ended) > _REMEMBERED:
            self._release(self._forget(next(iter(self._ended))))

    def episode_of(self, sequence: Sequence, step: int) -> int | None:
        """If it is a next turn, it takes over the pages that were held for that."""
        if sequence.completion is not None or (found := self._last_turn(sequence)) is None:
            return None
        turn, tiles = found
        sequence.had_cached = tiles * self._size * (turn.generation == self._generation)
        self._forget(turn)
        self._unanswered = 0
        self._delays.append(step - turn.step)
        most = self._cache.pool.size * self._size // _TOKENS_PER_STEP
        self._patience = min(sorted(self._delays)[len(self._delays) * 9 // 10] * 3 // 2, most) + 16
        if turn in self._awaited:
            del self._awaited[turn]
            self._queued[sequence] = turn
        return turn.rank.episode

    def leave_queue(self, sequence: Sequence) -> None:
        if turn := self._queued.pop(sequence, None):
            self._release(turn)

    def expire(self, step: int) -> None:
        """A turn whose next is overdue was probably its episode's last."""
        while (turn := next(iter(self._awaited), None)) and step - turn.step > self._patience:
            self._release(turn)

    def give_way(self, to: Rank | None = None) -> bool:
        """Lets go of the pages of the episode that ranks last, if that is behind this rank."""
        held = dict.fromkeys(self._awaited) | {t: s for s, t in self._queued.items()}
        ranks = {turn: (held[turn] or turn).rank for turn in held}
        last = max(ranks, key=ranks.__getitem__, default=None)
        if last is None or (to is not None and ranks[last] <= to):
            return False
        if sequence := held[last]:
            del self._queued[sequence]
        self._release(last)
        return True

    def release_all(self) -> None:
        for turn in (*self._awaited, *self._queued.values()):
            self._release(turn)
        self._queued.clear()

    def forget_kv(self) -> None:
        self.release_all()
        self._generation += 1

    def _last_turn(self, sequence: Sequence) -> tuple[_Turn, int] | None:
        """With the number of tiles that the two are known to share."""
        if not self._by_key:
            return None
        prompt, salt = sequence.prompt, sequence.cache_salt
        last_prompt, last_salt, keys = self._last
        if prompt is not last_prompt or salt != last_salt:
            keys = self._cache.prefixes.keys(prompt, salt)
            self._last = prompt, salt, keys
        for tiles in range(len(keys), 0, -1):
            for turn in self._by_key.get(keys[tiles - 1], ()):
                where, ids = turn.tail
                if len(prompt) > turn.prompt_length and prompt[where].tobytes() == ids:
                    return turn, tiles
        return None

    def _forget(self, turn: _Turn) -> _Turn:
        del self._ended[turn]
        for key in turn.keys:
            if turn in (turns := self._by_key.get(key, deque())):
                turns.remove(turn)
                if not turns:
                    del self._by_key[key]
        return turn

    def _release(self, turn: _Turn) -> None:
        self._awaited.pop(turn, None)
        self._cache.release(turn.pages)
        turn.pages = []
