"""All that the pool asks of Ray: a cluster, and a process for each replica."""

import logging
import os
import sys
import uuid
from collections import Counter
from contextlib import suppress
from subprocess import DEVNULL, Popen
from typing import Any

import ray
import torch
from ray._private import services
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollout.errors import ModelError
from rollout.pool import local_head
from rollout.pool.handle import ReplicaLostError, timeout_cause
from rollout.pool.options import PoolOptions
from rollout.pool.replica import Replica
from rollout.threads import in_background


class Cluster:
    """Ray is shut down with the last of a process's pools, and only if one of them connected."""

    def __init__(self, options: PoolOptions) -> None:
        self._options = options
        if not isinstance(group := options.placement_group, PlacementGroup | None):
            raise ModelError(f"placement_group must be Ray's, not a {type(group).__name__}")
        connects, self._is_local = not ray.is_initialized(), False
        if connects and (os.environ.get("RAY_ADDRESS") or services.find_bootstrap_address(None)):
            try:
                ray.init(logging_level=logging.WARNING)
            except ConnectionError as error:
                raise ModelError(f"the Ray cluster could not be joined: {error}") from error
        elif connects:
            start_local()
            self._is_local = True
        self._connection = _connection()
        self._claims = f"rollout-engine/{self._connection}/"
        self._claim = self._claims + uuid.uuid4().hex
        if connects or internal_kv._internal_kv_list(self._claims):
            internal_kv._internal_kv_put(self._claim, b"")

    @property
    def has_gpus(self) -> bool:
        return torch.cuda.is_available() or "GPU" in ray.cluster_resources()

    def require_room(self, gpus: float) -> None:
        """Refuses what can never fit. A cluster of the user's may grow, so there replicas wait."""
        options = self._options
        places = []
        if self._is_local:
            (machine,) = ray.nodes()  # type: ignore[no-untyped-call]
            places.append(("this machine", machine["Resources"], options.replicas))
        for index, count in Counter(options.bundles or ()).items():
            if index >= len(bundles := options.placement_group.bundle_specs):
                raise ModelError(f"there is no bundle {index}: the group has {len(bundles)}")
            places.append((f"bundle {index}", bundles[index], count))
        for place, resources, count in places:
            for kind, each in (("GPU", gpus), ("CPU", options.cpus_per_replica)):
                if each * count > (total := resources.get(kind, 0)) + 1e-6:
                    raise ModelError(
                        f"{place} has {total:g} {kind}s, and its replicas need {each * count:g}; "
                        f"lower replicas, or {kind.lower()}s_per_replica, which may be a fraction"
                    )

    def spawn(self, slot: int, gpus: float) -> "Process":
        _require(self._connection)
        options, strategy = self._options, None
        if options.placement_group is not None:
            strategy = PlacementGroupSchedulingStrategy(
                options.placement_group, options.bundle(slot)
            )
        threads: Any = {"concurrency_groups": {"poll": 1}}
        kind: Any = ray.remote(**threads)(RolloutReplica)
        try:
            actor = kind.options(
                num_gpus=gpus, num_cpus=options.cpus_per_replica, scheduling_strategy=strategy
            ).remote()
        except ValueError as error:
            raise ModelError(f"Ray cannot place replica {slot}: {error}") from error
        return Process(actor, self._connection)

    def close(self) -> None:
        if _connection() == self._connection and internal_kv._internal_kv_exists(self._claim):
            internal_kv._internal_kv_del(self._claim)
            if not internal_kv._internal_kv_list(self._claims):
                ray.shutdown()


class Process:
    """Calls run one at a time, in order. `receive` has a thread of its own over there."""

    def __init__(self, actor: Any, connection: str | None) -> None:
        self._actor, self._connection = actor, connection

    def send(self, *call: object) -> None:
        _require(self._connection)
        self._actor.run.remote(*call)

    def receive(self, timeout: float) -> bytes:
        _require(self._connection)
        try:
            events = self._actor.poll.options(concurrency_group="poll").remote()
            frame: bytes = ray.get(events, timeout=timeout)
        except GetTimeoutError:
            raise ReplicaLostError(timeout_cause(timeout)) from None
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            raise ReplicaLostError(str(cause)) from error
        return frame

    def kill(self) -> None:
        with suppress(ReplicaLostError):
            _require(self._connection)
            ray.kill(self._actor)


class RolloutReplica(Replica):
    """The name is what Ray's tools and `ps` show."""

    def __init__(self) -> None:
        super().__init__(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


def start_local() -> None:
    """Connects to a new cluster, which ends with this connection."""
    reading, writing = os.pipe()
    arguments = map(str, (os.getpid(), torch.cuda.device_count(), writing))
    command = [sys.executable, "-P", local_head.__file__, *arguments]
    with open(reading) as pipe:
        with open(writing):  # In its own session, Ctrl-C at the terminal does not reach it.
            head = Popen(command, stdin=DEVNULL, pass_fds=[writing], start_new_session=True)
        in_background(head.wait)
        try:
            if not (address := pipe.readline().strip()):
                raise ModelError(
                    f"a local Ray cluster ended at its start, with status {head.wait()}"
                )
            # Ray would replace a plain 127.0.0.1 with the machine's outward address.
            ray.init(
                address.replace("127.0.0.1", "[::ffff:127.0.0.1]"), logging_level=logging.WARNING
            )
        except BaseException:
            head.terminate()
            raise


def _connection() -> str | None:
    """Names this process's present connection to Ray."""
    return ray.get_runtime_context().get_worker_id() if ray.is_initialized() else None


def _require(connection: str | None) -> None:
    """After `ray.shutdown()`, most of Ray's calls would start a new cluster."""
    if _connection() != connection:
        raise ReplicaLostError("Ray was shut down under the pool")
