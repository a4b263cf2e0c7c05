"""Puts a pool's parts together."""

import functools
import secrets
from contextlib import ExitStack, closing

import torch

from rollout.drafts import load_draft
from rollout.engine.loop import Loop
from rollout.engine.options import has_fp8_weights, resolve_dtype
from rollout.errors import ModelError
from rollout.loading import FoundModel
from rollout.pool.broadcast import Broadcaster
from rollout.pool.cluster import Cluster
from rollout.pool.dispatcher import Dispatcher
from rollout.pool.host_weights import HostWeights
from rollout.pool.messages import EngineSpec
from rollout.pool.options import PoolOptions
from rollout.pool.supervisor import Supervisor


def assemble(found: FoundModel, options: PoolOptions) -> Supervisor:
    """No replica has started yet."""
    engine, secret = options.engine, secrets.token_hex()
    with ExitStack() as stack:
        cluster = stack.enter_context(closing(Cluster(options)))
        gpus = options.gpus(cluster_has_any=cluster.has_gpus)
        cluster.require_room(gpus)
        device = torch.device("cuda" if gpus else "cpu")

        dtype = resolve_dtype(engine["dtype"], device)
        fp8_weights = has_fp8_weights(engine["weight_dtype"], found.config)
        weights = stack.enter_context(closing(HostWeights(found.config, dtype, fp8_weights)))
        own_gpu = None
        if gpus and options.transport != "gloo" and torch.cuda.is_available():
            weights.pin(own_gpu := torch.device("cuda", torch.cuda.current_device()))
        elif options.transport in ("nccl", "ipc"):
            raise ModelError(
                f"transport={options.transport!r} needs replicas on GPUs, and a GPU in this "
                'process; use "gloo"'
            )
        broadcaster = Broadcaster(options.transport, own_gpu, secret, options.timeout)

        dispatcher = Dispatcher(engine["max_running"], prefix_cache=engine["prefix_cache"])
        loop = stack.enter_context(closing(Loop(lambda: dispatcher)))
        spawn = functools.partial(cluster.spawn, gpus=gpus)
        draft = load_draft(
            engine["speculation"], found, dtype, is_random=engine["load"] == "random"
        )
        theirs = {**engine, "device": device.type, "load": "empty"}
        theirs["speculation"] = draft or engine["speculation"]
        spec = EngineSpec(found.config, found.tokenizer, found.end_ids, theirs, secret)
        return Supervisor(spawn, options, spec, loop, weights, broadcaster, stack.pop_all())
