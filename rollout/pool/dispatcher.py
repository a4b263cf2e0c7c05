"""Hands sequences to replicas, takes their output, and moves those of a replica that dies."""

import bisect
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

import numpy as np

from rollout.engine.recorder import Recorder
from rollout.engine.sequence import Ending, Sequence
from rollout.errors import EngineStateError
from rollout.kernels.layout import PAGE
from rollout.pool.handle import ReplicaHandle
from rollout.pool.messages import Piece
from rollout.pool.routed_request import RoutedRequest
from rollout.pool.router import Router

# From its second death on, a sequence runs in ever smaller batches. If it dies alone it is blamed.
_SUSPECT_AFTER, _BLAME_AFTER, _BATCH_SHRINKS = 2, 3, 8
_GAUGES = ("running", "kv_tokens", "kv_tokens_used")


class Dispatcher:
    """A replica gets two full batches at most. The rest wait here for whichever has room first."""

    def __init__(self, max_running: int, *, prefix_cache: bool) -> None:
        self._max_running, self._prefix_cache = max_running, prefix_cache
        self.router: Router[ReplicaHandle] = Router(PAGE)
        self.replicas: tuple[ReplicaHandle, ...] = ()  # Replaced whole, so any thread may read it.
        self.requests: dict[Sequence, RoutedRequest] = {}
        self._queue: deque[list[RoutedRequest]] = deque()
        self._out: dict[int, RoutedRequest] = {}
        self._counts: Counter[ReplicaHandle] = Counter()
        self._suspects: set[RoutedRequest] = set()
        self._keys = itertools.count()
        self.recorder = Recorder()  # For a trace of the requests. The totals are the replicas'.
        self._counters = Counter(lost_replicas=0)  # With those of the replicas that are lost.

    @property
    def is_empty(self) -> bool:
        return not self.requests

    def has_work(self, *, may_launch: bool) -> bool:
        return False  # Whatever a replica does comes as a command.

    def unfinished(self) -> list[Sequence]:
        return list(self.requests)

    def stats(self) -> dict[str, int]:
        totals = Counter(dict.fromkeys(_GAUGES, 0))
        for each in (self._counters, *(replica.stats for replica in self.replicas)):
            totals.update(each)
        return {**totals, "replicas": len(self.replicas)}

    def join(self, replica: ReplicaHandle) -> None:
        self.replicas += (replica,)
        self.router.add(replica, replica.info.kv_tokens if self._prefix_cache else 0)

    def lose(self, replica: ReplicaHandle, *, was_running: bool) -> None:
        counters = {name: n for name, n in replica.stats.items() if name not in _GAUGES}
        self._counters.update(counters, lost_replicas=1)
        orphans = [each for each in self._out.values() if each.replica is replica]
        for request in orphans:
            self._recall(request)
            request.deaths += was_running
            if was_running and request.deaths >= _SUSPECT_AFTER:
                request.batch_limit = max(1, len(orphans) // _BATCH_SHRINKS)
                self._suspects.add(request)
        self.replicas = tuple(each for each in self.replicas if each is not replica)
        self.router.remove(replica)
        del self._counts[replica]
        self._queue.extendleft(reversed(self._groups(orphans)))
        if was_running and len(orphans) == 1 and orphans[0].deaths >= _BLAME_AFTER:
            self._blame(orphans[0], replica)
        self.abort([each.sequence for each in orphans if each.is_aborted])

    def add(self, sequences: Iterable[Sequence]) -> None:
        requests = {
            sequence: RoutedRequest(sequence, key=next(self._keys)) for sequence in sequences
        }
        self.requests |= requests
        for group in self._groups(requests.values()):
            if self._queue and _priority(group) < _priority(self._queue[-1]):
                bisect.insort(self._queue, group, key=_priority)
            else:
                self._queue.append(group)

    def step(self, version: int, *, may_launch: bool) -> None:
        sent: defaultdict[ReplicaHandle, list[RoutedRequest]] = defaultdict(list)
        while may_launch and self._queue:
            if group := [each for each in self._queue[0] if each.sequence.ending is None]:
                if not (among := [each for each in self.replicas if self._has_room(each, group)]):
                    break
                sent[self._place(group, among)] += group
            self._queue.popleft()
        for replica, requests in sent.items():
            replica.tell("add", [each.work() for each in requests])

    def take(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if (request := self._out.get(piece.key)) is None:
                continue
            request.take(piece)
            if piece.ending is None:
                if request.sequence.is_streamed:
                    request.sequence.listener.progressed(request.sequence)
                continue
            sequence, replica = request.sequence, request.replica
            assert replica is not None
            self.router.remember(
                replica, self.router.keys(sequence.token_ids(), sequence.cache_salt)
            )
            self._end(sequence, piece.ending)

    def abort(self, sequences: Iterable[Sequence]) -> None:
        """A sequence that is on a replica ends when its last piece comes."""
        keys: defaultdict[ReplicaHandle, list[int]] = defaultdict(list)
        for sequence in sequences:
            if (request := self.requests.get(sequence)) and request.replica:
                request.is_aborted = True
                keys[request.replica].append(request.key)
            elif sequence.ending is None:
                self._end(sequence, Ending("abort"))
        for replica, some in keys.items():
            replica.tell("abort", some)

    def fail(self, sequences: Iterable[Sequence], error: BaseException) -> None:
        for sequence in sequences:
            if (request := self.requests.get(sequence)) and request.replica:
                request.replica.tell("abort", [request.key])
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
                if (request := self.requests.get(sequence)) and request.replica:
                    request.replica.tell("stream", [request.key])

    def _groups(self, requests: Iterable[RoutedRequest]) -> list[list[RoutedRequest]]:
        """Those of one prompt stay together, up to a batch of them."""
        alike: defaultdict[object, list[RoutedRequest]] = defaultdict(list)
        for each in requests:
            alike[each.sequence.prompt.tobytes(), each.sequence.adapter, each.batch_limit].append(
                each
            )
        groups = []
        for some in alike.values():
            size = some[0].batch_limit or self._max_running
            groups += [some[start : start + size] for start in range(0, len(some), size)]
        return groups

    def _has_room(self, replica: ReplicaHandle, group: list[RoutedRequest]) -> bool:
        suspects = (each for each in self._suspects if each.replica is replica)
        most = min(each.batch_limit or 2 * self._max_running for each in (group[0], *suspects))
        return self._counts[replica] + len(group) <= most

    def _place(self, group: list[RoutedRequest], among: list[ReplicaHandle]) -> ReplicaHandle:
        first, router = group[0].sequence, self.router
        charges = np.array([each.tokens_left() for each in group]) + len(first.prompt) // len(group)
        keys = router.keys(first.prompt, first.cache_salt)
        replica = router.choose(among, keys, int(charges.max()))
        router.remember(replica, keys)
        for request, charge in zip(group, charges.tolist(), strict=True):
            request.replica, request.charge, self._out[request.key] = replica, charge, request
            router.load[replica] += charge
        self._counts[replica] += len(group)
        return replica

    def _recall(self, request: RoutedRequest) -> None:
        if (replica := request.replica) is not None:
            self.router.load[replica] -= request.charge
            self._counts[replica] -= 1
            request.replica = None
            del self._out[request.key]

    def _blame(self, culprit: RoutedRequest, replica: ReplicaHandle) -> None:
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
        self.recorder.ended(sequence)
        sequence.listener.ended(sequence)

    def _retire(self, sequence: Sequence, ending: Ending) -> None:
        sequence.ending = ending
        if request := self.requests.pop(sequence, None):
            self._recall(request)
            self._suspects.discard(request)


def _priority(group: list[RoutedRequest]) -> int:
    return group[0].sequence.rank.priority
