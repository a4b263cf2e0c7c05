"""How rank 0 and the other ranks agree on an engine, and how those then serve it."""

import json
import os
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from subprocess import Popen
from tempfile import TemporaryDirectory
from typing import Any

import torch

from rollout.engine.cache.spec import CacheGroups
from rollout.engine.execution.inputs import Inputs
from rollout.engine.execution.regions import Carver
from rollout.engine.execution.stored import declare
from rollout.engine.execution.worker import Worker
from rollout.engine.fingerprint import fingerprint
from rollout.engine.options import Options
from rollout.engine.parallel.collectives import new_unique_id
from rollout.engine.parallel.group import TPGroup
from rollout.engine.parallel.processes import start_workers
from rollout.engine.parallel.shard import Shards
from rollout.engine.scheduling.scheduler import Limits
from rollout.errors import ModelError
from rollout.kernels.layout import Spans
from rollout.weights.transfer.transports.identity import DeviceIdentity


def tp_group_of(
    rank: int,
    size: int,
    sockets: Mapping[int, socket.socket],
    processes: Sequence[Popen[bytes]] = (),
) -> TPGroup:
    return TPGroup(
        rank,
        size,
        sockets,
        (Options, Limits, CacheGroups, Inputs, Spans, DeviceIdentity),
        processes,
    )


def start_tp_group(config: Any, devices: Sequence[torch.device]) -> TPGroup:
    """With this process as rank 0, and a new one for each other device."""
    if len(devices) == 1:
        return TPGroup()
    Shards(declare(config, Carver(), torch.float32)[0], len(devices))  # Refuses before any starts.
    return tp_group_of(0, len(devices), *start_workers(devices))


def initialize(tp_group: TPGroup, config: Any, options: Options) -> Options:
    """Returns the options with a `memory` that every rank has."""
    tp_group.send(config.to_json_string(use_diff=False), options)
    fingerprints, identities = zip(_description(options), *tp_group.receive(), strict=True)
    if len(set(fingerprints)) > 1:
        raise ModelError(f"the ranks would not compute alike: {sorted(set(fingerprints))}")
    gpus = [each.gpu for each in identities if each.gpu]
    if len({(each.gpu, each.nccl_host) for each in identities}) < len(gpus):
        raise ModelError("two ranks have one GPU: give each its own with device=")
    with TemporaryDirectory(prefix="rollout-") as folder:
        tp_group.send(unique_id := new_unique_id(options.device, os.path.join(folder, "store")))
        tp_group.join(unique_id, options.device)
        free = [_free_bytes(options.device), *(each for (each,) in tp_group.receive())]
    if not gpus or isinstance(options.memory, int):
        return options
    least = min(own // gpus.count(gpu) for own, gpu in zip(free, gpus, strict=True))
    return replace(options, memory=int(options.memory * least))


def run(tp_group: TPGroup, device: torch.device) -> None:
    """Serves rank 0 on this thread, until the TP group breaks. Rank 0 reports why."""
    from transformers import AutoConfig

    worker = None
    try:
        with suppress(Exception), tp_group.guarded(), torch.no_grad():
            ((config, options),) = tp_group.receive()
            options = replace(options, device=device)
            tp_group.send(*_description(options))
            ((unique_id,),) = tp_group.receive()
            tp_group.join(unique_id, device)
            tp_group.send(_free_bytes(device))
            worker = Worker(AutoConfig.for_model(**json.loads(config)), options, None, tp_group)
            while True:
                _dispatch(worker, *tp_group.receive()[0])
    finally:
        tp_group.close() if worker is None else worker.close()


def _dispatch(worker: Worker, command: str, *arguments: Any) -> None:
    """A command is the name of the method that rank 0 is in."""
    owner = next(each for each in (worker, worker.policy, worker.store) if hasattr(each, command))
    getattr(owner, command)(*arguments)


def _description(options: Options) -> tuple[str, DeviceIdentity]:
    return fingerprint(options), DeviceIdentity.of(options.device)


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
