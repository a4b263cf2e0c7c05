"""Puts a pool's parts together, and starts its replicas."""

import functools
import secrets
from contextlib import ExitStack, closing
from typing import cast

import torch

from rollout.engine.core import Core
from rollout.engine.loop import Loop
from rollout.engine.options import resolve_dtype
from rollout.engine.state import State
from rollout.errors import ModelError
from rollout.loading import FoundModel
from rollout.pool.broadcast import Broadcaster
from rollout.pool.cluster import Cluster
from rollout.pool.control import PoolControl
from rollout.pool.core import PoolCore
from rollout.pool.dispatcher import Dispatcher
from rollout.pool.fleet import Fleet
from rollout.pool.master import Master
from rollout.pool.messages import Blueprint
from rollout.pool.options import PoolOptions


def assemble(found: FoundModel, options: PoolOptions) -> tuple[Loop, PoolControl]:
    """The replicas have no weights yet. After an error nothing is left running."""
    engine, secret = options.engine, secrets.token_hex()
    with ExitStack() as stack:
        cluster = stack.enter_context(closing(Cluster(options)))
        gpus = options.gpus(cluster_has_any=cluster.has_gpus)
        cluster.require_room(gpus)
        device = torch.device("cuda" if gpus else "cpu")

        dtype = resolve_dtype(engine["dtype"], device)
        master = stack.enter_context(closing(Master(found.config, dtype, engine["max_adapters"])))
        own_gpu = None
        if gpus and options.transport != "gloo" and torch.cuda.is_available():
            master.pin(own_gpu := torch.device("cuda", torch.cuda.current_device()))
        elif options.transport in ("nccl", "ipc"):
            raise ModelError(
                f"transport={options.transport!r} needs replicas on GPUs, and a GPU in this "
                'process; use "gloo"'
            )
        broadcaster = Broadcaster(options.transport, own_gpu, secret, options.timeout)

        dispatcher = Dispatcher(engine["max_running"], prefix_cache=engine["prefix_cache"])
        core = PoolCore(dispatcher, State(missing=frozenset(master.layout.targets)))
        loop = stack.enter_context(closing(Loop(lambda: cast(Core, core))))

        spawn = functools.partial(cluster.spawn, gpus=gpus)
        fleet = Fleet(spawn, options.timeout, loop, core, master, broadcaster)
        stack.enter_context(closing(fleet))
        # "random" also stands for a draft model's weights.
        load = "random" if engine["load"] == "random" else "empty"
        theirs = {**engine, "device": device.type, "load": load}
        blueprint = Blueprint(found.config, found.tokenizer, found.end_ids, theirs, secret)
        fleet.start(options.replicas, blueprint)
        rank = engine["max_adapter_rank"]
        return loop, PoolControl(loop, core, fleet, master, rank, stack.pop_all())
