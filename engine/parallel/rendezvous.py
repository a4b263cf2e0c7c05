"""Connects the ranks, by Unix sockets in a folder that only this user can enter."""

import os
import sys
import time
import uuid
from collections.abc import Sequence
from subprocess import DEVNULL, Popen
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed

from rollout.engine.parallel.collectives import TIMEOUT_SECONDS
from rollout.engine.parallel.group import TPGroup
from rollout.errors import ModelError

if TYPE_CHECKING:
    from rollout.rpc.connections import Connections

_START_SECONDS = 600
_PATH_BYTES = 256
_WORKER = "from rollout.engine.execution.worker_loop import main; main()"


def with_new_processes(devices: Sequence[torch.device]) -> TPGroup:
    """This process is rank 0, and starts one for each other device."""
    size, processes = len(devices), list[Popen[bytes]]()
    with TemporaryDirectory(prefix="rollout-") as folder:
        connections = _connect(folder, 0, size)
        try:
            for rank in range(1, size):
                processes.append(_start_worker(folder, rank, devices))
            _wait_for_all(connections, processes)
        except BaseException:
            TPGroup(connections, processes).close()
            raise
        return TPGroup(connections, processes)


def as_worker(folder: str, rank: int, size: int) -> TPGroup:
    return TPGroup(_connect(folder, rank, size))


def on_process_group(group: Any) -> TPGroup:
    """Every process of a trainer's group calls it. The group itself carries only a path."""
    rank, size = group.rank(), group.size()
    device = "cpu" if "cpu" in distributed.get_backend_config(group) else "cuda"
    with TemporaryDirectory(prefix="rollout-") as own:
        first = None if rank else _connect(own, 0, size)
        path = torch.tensor(list(own.encode().ljust(_PATH_BYTES)), dtype=torch.uint8, device=device)
        try:
            distributed.broadcast(path, group=group, group_src=0)
            folder = bytes(path.tolist()).decode().rstrip()
            arrived = torch.tensor([int(os.access(folder, os.R_OK))], device=device)
            distributed.all_reduce(arrived, group=group)
            if arrived.item() < size:
                raise ModelError(
                    "the processes of a tensor_parallel group must be on one machine, with one "
                    "user and one temporary folder"
                )
            if first is None:
                return as_worker(folder, rank, size)
            _wait_for_all(first)
        except BaseException:
            TPGroup(first).close()
            raise
        return TPGroup(first)


def _connect(folder: str, rank: int, size: int) -> "Connections":
    from rollout.rpc.connections import Connections  # Loads ZeroMQ.

    return Connections(folder, rank, size, TIMEOUT_SECONDS)


def _start_worker(folder: str, rank: int, devices: Sequence[torch.device]) -> Popen[bytes]:
    """It runs none of the caller's program, and Ctrl-C at its terminal does not reach it."""
    device = devices[rank]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    if device.type == "cuda" and device in devices[:rank]:
        environment["NCCL_HOSTID"] = uuid.uuid4().hex  # Or NCCL refuses to share a GPU.
    command = [sys.executable, "-P", "-c", _WORKER, *map(str, (folder, rank, len(devices), device))]
    return Popen(command, stdin=DEVNULL, env=environment, start_new_session=True)


def _wait_for_all(connections: "Connections", processes: Sequence[Popen[bytes]] = ()) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not connections.have_all_connected():
        for rank, process in enumerate(processes, 1):
            if (status := process.poll()) is not None:
                raise ModelError(f"rank {rank} ended at its start, with status {status}")
        if time.monotonic() > deadline:
            raise ModelError(f"the other ranks did not start in {_START_SECONDS} s")
        time.sleep(0.01)
