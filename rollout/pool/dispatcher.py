"""Hands jobs to replicas, takes their output, and hands out again those of a replica that dies."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

import numpy as np

from rollout.engine.sequence import Ending, Output
from rollout.engine.task import Job
from rollout.errors import EngineStateError
from rollout.kernels.layout import PAGE
from rollout.pool.handle import Handle
from rollout.pool.messages import Piece
from rollout.pool.router import Router
from rollout.pool.ticket import Ticket

# From its second death on, a job runs in ever smaller company. It is to blame if it dies alone.
_SUSPECT_AFTER, _BLAME_AFTER, _COMPANY_SHRINKS = 2, 3, 8
_GAUGES = ("running", "kv_tokens", "kv_tokens_used")


class Dispatcher:
    """A replica gets two full batches at most. The rest wait here for whichever has room first."""

    def __init__(self, max_running: int, *, prefix_cache: bool) -> None:
        self._max_running, self._prefix_cache = max_running, prefix_cache
        self.router: Router[Handle] = Router(PAGE)
        self.replicas: tuple[Handle, ...] = ()  # Replaced whole, so any thread may read it.
        self.tickets: dict[Job, Ticket] = {}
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

    def unfinished(self) -> list[Job]:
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
        self.abort([each.job for each in orphans if each.is_aborted])

    def add(self, jobs: Iterable[Job]) -> None:
        tickets = {job: Ticket(job, key=next(self._keys)) for job in jobs}
        self.tickets |= tickets
        self._queue.extend(self._groups(tickets.values()))

    def step(self, version: int, *, may_launch: bool) -> None:
        sent: defaultdict[Handle, list[Ticket]] = defaultdict(list)
        while may_launch and self._queue:
            if group := [each for each in self._queue[0] if each.job.ending is None]:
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
                self._stream(ticket.job, piece.output)
                continue
            job, replica = ticket.job, ticket.replica
            assert replica is not None
            ticket.output()
            self.router.remember(replica, self.router.keys(job.tokens(), job.salt()))
            self._end(job, piece.ending)

    def abort(self, jobs: Iterable[Job]) -> None:
        """A job that is on a replica ends when its last piece comes."""
        keys: defaultdict[Handle, list[int]] = defaultdict(list)
        for job in jobs:
            if (ticket := self.tickets.get(job)) and ticket.replica:
                ticket.is_aborted = True
                keys[ticket.replica].append(ticket.key)
            elif job.ending is None:
                self._end(job, Ending("abort"))
        for replica, some in keys.items():
            replica.tell("abort", some)

    def fail(self, jobs: Iterable[Job], error: BaseException) -> None:
        for job in jobs:
            if (ticket := self.tickets.get(job)) and ticket.replica:
                ticket.replica.tell("abort", [ticket.key])
            self._retire(job, Ending("error", error=str(error)))
            job.task.listener.failed(job, error)

    def fail_all(self, error: BaseException) -> None:
        self.fail(self.unfinished(), error)

    def close(self) -> None:
        for replica in self.replicas:
            self.lose(replica, was_running=False)

    def stream(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if job.ending is None and job.task.streamed is None:
                job.task.streamed = 0
                if ticket := self.tickets.get(job):
                    self._stream(job, ticket.output())
                    if ticket.replica:
                        ticket.replica.tell("follow", [ticket.key])

    def _groups(self, tickets: Iterable[Ticket]) -> list[list[Ticket]]:
        """Those of one prompt stay together, up to a batch of them."""
        alike: defaultdict[object, list[Ticket]] = defaultdict(list)
        for each in tickets:
            alike[each.job.prompt.tobytes(), each.job.task.adapter, each.company].append(each)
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
        first, router = group[0].job, self.router
        charges = np.array([each.tokens_left() for each in group]) + len(first.prompt) // len(group)
        keys = router.keys(first.prompt, first.salt())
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
        siblings = [each for each in self._suspects if each.job.prompt is culprit.job.prompt]
        for job in [each.job for each in siblings if each.replica is None]:
            if job.given is None:
                self._end(job, Ending("error", error=cause))
            else:
                self.fail([job], EngineStateError(cause))

    def _stream(self, job: Job, news: Output) -> None:
        if job.task.streamed is not None and len(news.tokens):
            job.task.streamed += len(news.tokens)
            job.task.listener.progressed(job, news)

    def _end(self, job: Job, ending: Ending) -> None:
        self._retire(job, ending)
        job.task.listener.ended(job)

    def _retire(self, job: Job, ending: Ending) -> None:
        job.ending = ending
        if ticket := self.tickets.pop(job, None):
            ticket.output()
            self._recall(ticket)
            self._suspects.discard(ticket)
