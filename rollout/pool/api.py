"""The `EnginePool`."""

import atexit
import os
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, Literal

from torch import nn

from rollout import checks
from rollout.api import Engine
from rollout.errors import ModelError
from rollout.loading import find_model
from rollout.pool.options import PoolOptions, engine_options
from rollout.weights.sources import Entries, join_gathers
from rollout.weights.update import Update, UpdateOptions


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
        tokenizer, revision = options.pop("tokenizer"), options.pop("revision")
        load, seed = options["load"], options["seed"]
        placement = gpus_per_replica, cpus_per_replica, placement_group, bundles
        checked = PoolOptions(replicas, *placement, transport, timeout, options)
        if not find_spec("ray"):
            raise ModelError('EnginePool needs Ray: pip install "rollout-engine[ray]"')
        found = find_model(model, tokenizer, needs_weights=load == "checkpoint", revision=revision)

        from rollout.pool.assembly import assemble  # Loads Ray and ZeroMQ.

        limit, rank = checks.plain(options["vocab_limit"]), options["max_adapter_rank"]
        self._start(assemble(found, checked), found, load, int(seed), limit, rank)
        atexit.register(self._finalizer)  # Again, so that it runs before Ray's own.

    def _update(self, entries: Entries, options: UpdateOptions) -> int:
        """Gathers each sharded tensor once, whatever happens, as the other ranks' senders do."""
        unread = iter(entries)
        try:
            Update(self._lifecycle.store, options).check_source(entries, may_gather=False)
            return self._lifecycle.update(options, lambda update: update.write_source(unread))
        except Exception:
            with suppress(Exception):
                join_gathers(unread)
            raise
