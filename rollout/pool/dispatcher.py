"""Hands sequences to replicas, takes their output, and moves those of a replica that dies."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

import numpy as np

from rollout.engine.sequence import Ending, Sequence
from rollout.errors import EngineStateError
from rollout.kernels.layout import PAGE
from rollout.pool.handle import Handle
from rollout.pool.messages import Piece
from rollout.pool.router import Router
from rollout.pool.ticket import Ticket

# From its second death on, a sequence runs in ever smaller company. If it dies alone it is blamed.
_SUSPECT_AFTER, _BLAME_AFTER, _COMPANY_SHRINKS = 2, 3, 8
_GAUGES = ("running", "kv_tokens", "kv_tokens_used")


class Dispatcher:
    """A replica gets two full batches at most. The rest wait here for whichever has room first."""

    def __init__(self, max_running: int, *, prefix_cache: bool) -> None:
        self._max_running, self._prefix_cache = max_running, prefix_cache
        self.router: Router[Handle] = Router(PAGE)
        self.replicas: tuple[Handle, ...] = ()  # Replaced whole, so any thread may read it.
        self.tickets: dict[Sequence, Ticket] = {}
        self._queue: deque[list[Ticket]] = deque()
        self._out: dict[int, Ticket] = {}
        self._counts: Counter[Handle] = Counter()
        self._suspects: set[Ticket] = set()
        self._keys = itertools.count()
        self._counters = Counter(lost_replicas=0)  # With those of the replicas that are lost.

    @property
    def is_empty(self) -> bool:
        return not self.tickets

    def has_work(self, *, may_launch: bool) -> bool:
        return False  # Whatever a replica does comes as a command.

    def unfinished(self) -> list[Sequence]:
        return list(self.tickets)

    def stats(self) -> dict[str, int]:
        totals = Counter(dict.fromkeys(_GAUGES, 0))
        for each in (self._counters, *(replica.stats for replica in self.replicas)):
            totals.update(each)
        return {**totals, "replicas": len(self.replicas)}

    def join(self, replica: Handle) -> None:
        self.replicas += (replica,)
        self.router.add(replica, replica.profile.kv_tokens if self._prefix_cache else 0)

    def lose(self, replica: Handle, *, was_running: bool) -> None:
        counters = {name: n for name, n in replica.stats.items() if name not in _GAUGES}
        self._counters.update(counters, lost_replicas=1)
        orphans = [each for each in self._out.values() if each.replica is replica]
        for ticket in orphans:
            self._recall(ticket)
            ticket.deaths += was_running
            if was_running and ticket.deaths >= _SUSPECT_AFTER:
                ticket.company = max(1, len(orphans) // _COMPANY_SHRINKS)
                self._suspects.add(ticket)
        self.replicas = tuple(each for each in self.replicas if each is not replica)
        self.router.remove(replica)
        del self._counts[replica]
        self._queue.extendleft(reversed(self._groups(orphans)))
        if was_running and len(orphans) == 1 and orphans[0].deaths >= _BLAME_AFTER:
            self._blame(orphans[0], replica)
        self.abort([each.sequence for each in orphans if each.is_aborted])

    def add(self, sequences: Iterable[Sequence]) -> None:
        tickets = {sequence: Ticket(sequence, key=next(self._keys)) for sequence in sequences}
        self.tickets |= tickets
        self._queue.extend(self._groups(tickets.values()))

    def step(self, version: int, *, may_launch: bool) -> None:
        sent: defaultdict[Handle, list[Ticket]] = defaultdict(list)
        while may_launch and self._queue:
            if group := [each for each in self._queue[0] if each.sequence.ending is None]:
                if not (among := [each for each in self.replicas if self._has_room(each, group)]):
                    break
                sent[self._place(group, among)] += group
            self._queue.popleft()
        for replica, tickets in sent.items():
            replica.tell("add", [each.work() for each in tickets])

    def take(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if (ticket := self._out.get(piece.key)) is None:
                continue
            ticket.take(piece)
            if piece.ending is None:
                if ticket.sequence.is_streamed:
                    ticket.sequence.listener.progressed(ticket.sequence)
                continue
            sequence, replica = ticket.sequence, ticket.replica
            assert replica is not None
            self.router.remember(
                replica, self.router.keys(sequence.token_ids(), sequence.cache_salt)
            )
            self._end(sequence, piece.ending)

    def abort(self, sequences: Iterable[Sequence]) -> None:
        """A sequence that is on a replica ends when its last piece comes."""
        keys: defaultdict[Handle, list[int]] = defaultdict(list)
        for sequence in sequences:
            if (ticket := self.tickets.get(sequence)) and ticket.replica:
                ticket.is_aborted = True
                keys[ticket.replica].append(ticket.key)
            elif sequence.ending is None:
                self._end(sequence, Ending("abort"))
        for replica, some in keys.items():
            replica.tell("abort", some)

    def fail(self, sequences: Iterable[Sequence], error: BaseException) -> None:
        for sequence in sequences:
            if (ticket := self.tickets.get(sequence)) and ticket.replica:
                ticket.replica.tell("abort", [ticket.key])
            self._retire(sequence, Ending("error", error=str(error)))
            sequence.listener.failed(sequence, error)

    def fail_all(self, error: BaseException) -> None:
        self.fail(self.unfinished(), error)

    def close(self) -> None:
        for replica in self.replicas:
            self.lose(replica, was_running=False)

    def stream(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if sequence.ending is None and not sequence.is_streamed:
                sequence.is_streamed = True
                sequence.listener.progressed(sequence)
                if (ticket := self.tickets.get(sequence)) and ticket.replica:
                    ticket.replica.tell("follow", [ticket.key])

    def _groups(self, tickets: Iterable[Ticket]) -> list[list[Ticket]]:
        """Those of one prompt stay together, up to a batch of them."""
        alike: defaultdict[object, list[Ticket]] = defaultdict(list)
        for each in tickets:
            alike[each.sequence.prompt.tobytes(), each.sequence.adapter, each.company].append(each)
        groups = []
        for some in alike.values():
            size = some[0].company or self._max_running
            groups += [some[start : start + size] for start in range(0, len(some), size)]
        return groups

    def _has_room(self, replica: Handle, group: list[Ticket]) -> bool:
        suspects = (each for each in self._suspects if each.replica is replica)
        most = min(each.company or 2 * self._max_running for each in (group[0], *suspects))
        return self._counts[replica] + len(group) <= most

    def _place(self, group: list[Ticket], among: list[Handle]) -> Handle:
        first, router = group[0].sequence, self.router
        charges = np.array([each.tokens_left() for each in group]) + len(first.prompt) // len(group)
        keys = router.keys(first.prompt, first.cache_salt)
        replica = router.choose(among, keys, int(charges.max()))
        router.remember(replica, keys)
        for ticket, charge in zip(group, charges.tolist(), strict=True):
            ticket.replica, ticket.charge, self._out[ticket.key] = replica, charge, ticket
            router.load[replica] += charge
        self._counts[replica] += len(group)
        return replica

    def _recall(self, ticket: Ticket) -> None:
        if (replica := ticket.replica) is not None:
            self.router.load[replica] -= ticket.charge
            self._counts[replica] -= 1
            ticket.replica = None
            del self._out[ticket.key]

    def _blame(self, culprit: Ticket, replica: Handle) -> None:
        """Its siblings under suspicion go with it, as each could cost another replica."""
        cause = f"{culprit.deaths} replicas died running this request, the last as {replica.loss}"
        siblings = [
            each for each in self._suspects if each.sequence.prompt is culprit.sequence.prompt
        ]
        for sequence in [each.sequence for each in siblings if each.replica is None]:
            if sequence.completion is None:
                self._end(sequence, Ending("error", error=cause))
            else:
                self.fail([sequence], EngineStateError(cause))

    def _end(self, sequence: Sequence, ending: Ending) -> None:
        self._retire(sequence, ending)
        sequence.listener.ended(sequence)

    def _retire(self, sequence: Sequence, ending: Ending) -> None:
        sequence.ending = ending
        if ticket := self.tickets.pop(sequence, None):
            self._recall(ticket)
            self._suspects.discard(ticket)
