"""Replicas as threads of this process, which start at once, and helpers for pools of any kind."""

import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from rollout import EnginePool
from rollout.pool.handle import ReplicaLostError
from rollout.pool.replica import Replica


class ThreadProcess:
    def __init__(self):
        self.replica = Replica("127.0.0.1")
        self._calls = ThreadPoolExecutor(1)
        self._is_dead = threading.Event()

    def send(self, *call):
        self._calls.submit(self.replica.run, *pickle.loads(pickle.dumps(call)))

    def receive(self, timeout):
        events = None if self._is_dead.is_set() else self.replica.poll()
        if self._is_dead.is_set():
            raise ReplicaLostError("it was killed")
        return events

    def kill(self):
        if not self._is_dead.is_set():
            self._is_dead.set()
            with suppress(RuntimeError):
                self._calls.submit(self.replica.close)
            self._calls.shutdown(wait=False)


class ThreadCluster:
    has_gpus = False

    def __init__(self, options):
        pass

    def require_room(self, gpus):
        pass

    def spawn(self, slot, gpus):
        return ThreadProcess()

    def close(self):
        pass


def open_pool(model, replicas, device="cpu", **options):
    sizes = {"kv_tokens": 8192, "max_running": 32, "timeout": 120}
    return EnginePool(model, replicas=replicas, device=device, **sizes | options)


def processes(pool):
    """Those of the replicas that serve, oldest first."""
    return [each._process for each in pool._loop.batcher.replicas]


def wait_for(pool, **wanted):
    give_up = time.monotonic() + 300
    while not wanted.items() <= (stats := pool.stats()).items():
        assert time.monotonic() < give_up, stats
        time.sleep(0.05)


def streamed(deltas):
    """Each sample's ids, logprobs and versions. It must end once, with its last delta."""
    samples, ended = {}, set()
    for delta in deltas:
        assert delta.sample_index not in ended
        columns = samples.setdefault(delta.sample_index, ([], [], []))
        for column, more in zip(
            columns, (delta.token_ids, delta.logprobs, delta.versions), strict=True
        ):
            column += more
        if delta.finish_reason:
            ended.add(delta.sample_index)
    assert ended == samples.keys()
    return [samples[index] for index in sorted(samples)]


def columns(rollouts):
    return [(each.token_ids, each.logprobs, each.versions) for each in rollouts]
