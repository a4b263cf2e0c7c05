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
from rollout.engine.execution.worker import Worker
from rollout.engine.fingerprint import fingerprint
from rollout.engine.options import Options
from rollout.engine.parallel.collectives import invitation
from rollout.engine.parallel.group import TPGroup
from rollout.engine.parallel.processes import start_workers
from rollout.engine.parallel.shard import build_shard
from rollout.engine.scheduling.scheduler import Limits
from rollout.errors import ModelError
from rollout.kernels.layout import Spans
from rollout.weights.transfer.transports.place import Place


def team_of(
    rank: int,
    size: int,
    sockets: Mapping[int, socket.socket],
    processes: Sequence[Popen[bytes]] = (),
) -> TPGroup:
    return TPGroup(
        rank, size, sockets, (Options, Limits, CacheGroups, Inputs, Spans, Place), processes
    )


def start_team(config: Any, devices: Sequence[torch.device]) -> TPGroup:
    """With this process as rank 0, and a new one for each other device."""
    if len(devices) == 1:
        return TPGroup()
    build_shard(config, torch.float32, len(devices))  # Refuses before any starts.
    return team_of(0, len(devices), *start_workers(devices))


def lead(team: TPGroup, config: Any, options: Options) -> Options:
    """Returns the options with a `memory` that every rank has."""
    team.send(config.to_json_string(use_diff=False), options)
    prints, places = zip(_description(options), *team.receive(), strict=True)
    if len(set(prints)) > 1:
        raise ModelError(f"the ranks would not compute alike: {sorted(set(prints))}")
    gpus = [each.gpu for each in places if each.gpu]
    if len({(each.gpu, each.nccl_host) for each in places}) < len(gpus):
        raise ModelError("two ranks have one GPU: give each its own with device=")
    with TemporaryDirectory(prefix="rollout-") as folder:
        team.send(invited := invitation(options.device, os.path.join(folder, "store")))
        team.join(invited, options.device)
        free = [_free_bytes(options.device), *(each for (each,) in team.receive())]
    if not gpus or isinstance(options.memory, int):
        return options
    least = min(own // gpus.count(gpu) for own, gpu in zip(free, gpus, strict=True))
    return replace(options, memory=int(options.memory * least))


def follow(team: TPGroup, device: torch.device) -> None:
    """Serves rank 0 on this thread, until the team breaks. Rank 0 reports why."""
    from transformers import AutoConfig

    worker = None
    try:
        with suppress(Exception), team.guarded(), torch.no_grad():
            ((config, options),) = team.receive()
            options = replace(options, device=device)
            team.send(*_description(options))
            ((invited,),) = team.receive()
            team.join(invited, device)
            team.send(_free_bytes(device))
            worker = Worker(AutoConfig.for_model(**json.loads(config)), options, None, team)
            while True:
                _obey(worker, *team.receive()[0])
    finally:
        team.close() if worker is None else worker.close()


def _obey(worker: Worker, command: str, *arguments: Any) -> None:
    """A command is the name of the method that rank 0 is in."""
    owner = next(each for each in (worker, worker.policy, worker.store) if hasattr(each, command))
    getattr(owner, command)(*arguments)


def _description(options: Options) -> tuple[str, Place]:
    return fingerprint(options), Place.of(options.device)


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
