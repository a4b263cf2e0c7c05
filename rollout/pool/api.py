"""The `EnginePool`."""

import atexit
import os
import weakref
from collections.abc import Iterable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, cast

from torch import nn

from rollout import checks
from rollout.api import Engine
from rollout.errors import ModelError
from rollout.loading import find_model
from rollout.pool.options import PoolOptions, engine_options

if TYPE_CHECKING:
    from rollout.engine.control import Control


class EnginePool(Engine):
    """An `Engine` whose requests run on replicas, on Ray, with the results of a single one.

    It joins the cluster that `ray.init()` would, or starts one on this machine. A replica that
    dies is replaced, and its requests go on elsewhere.

    Args:
        model, options: As for `Engine`. Sizes such as `kv_tokens` are per replica.
        gpus_per_replica: What each reserves in Ray; a fraction lets it share a GPU. By default
            `tensor_parallel` of them, or none on CPUs.
        cpus_per_replica: What each reserves in Ray, and its threads. It has one thread at least.
        placement_group: A Ray placement group to run in.
        bundles: The index of each replica's bundle in it. By default, any that has room.
        transport: What carries weights. "auto" chooses by where each replica is.
        timeout: The seconds that a replica may take to start or to answer, or it counts as dead.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        *,
        replicas: int = 1,
        gpus_per_replica: float | None = None,
        cpus_per_replica: float = 0,
        placement_group: Any = None,
        bundles: Iterable[int] | None = None,
        transport: Literal["auto", "nccl", "ipc", "gloo"] = "auto",
        timeout: float = 300.0,
        **options: Any,
    ) -> None:
        options = engine_options(options)
        tokenizer, load, seed = options.pop("tokenizer"), options["load"], options["seed"]
        placement = gpus_per_replica, cpus_per_replica, placement_group, bundles
        checked = PoolOptions(replicas, *placement, transport, timeout, options)
        if not find_spec("ray"):
            raise ModelError('EnginePool needs Ray: pip install "rollout-engine[ray]"')
        found = find_model(model, tokenizer, needs_weights=load == "checkpoint")

        from rollout.pool.assembly import assemble  # Loads Ray and ZeroMQ.

        self._loop, self._pool = assemble(found, checked)
        self._control = cast("Control", self._pool)
        self._finalizer = weakref.finalize(self, self._pool.close)
        atexit.register(self._finalizer)  # Again, so that it runs before Ray's own.
        self._load(
            found,
            load,
            int(seed),
            self._pool.fleet.max_model_len,
            checks.plain(options["vocab_limit"]),
        )

    @property
    def fingerprint(self) -> str:
        """That of every replica."""
        return self._pool.fleet.fingerprint

    def abort(self) -> None:
        """Ends every request with "abort". Each keeps its output so far."""
        self._pool.abort()

    def stats(self) -> dict[str, int]:
        """An engine's, summed over the replicas; also `replicas` and `lost_replicas`."""
        return self._pool.stats()
