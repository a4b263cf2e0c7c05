"""Connects the processes of a trainer's group. The group itself carries only a path."""

import socket
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import distributed

from rollout.engine.parallel import processes
from rollout.errors import ModelError

_PATH_BYTES = 256


def rendezvous(group: Any) -> dict[int, socket.socket]:
    """Every rank calls it. Rank 0 gets a socket to each of the others, and they one to it."""
    rank, size, sockets = group.rank(), group.size(), {}
    device = "cpu" if "cpu" in distributed.get_backend_config(group) else "cuda"
    with ExitStack() as stack:
        listener = None if rank else stack.enter_context(processes.listening())
        name = listener.getsockname().encode() if listener else b""
        path = torch.tensor(list(name.ljust(_PATH_BYTES)), dtype=torch.uint8, device=device)
        distributed.broadcast(path, group=group, group_src=0)
        if rank:
            with suppress(OSError):
                sockets = {0: processes.connect(bytes(path.tolist()).decode().rstrip(), rank)}
        arrived = torch.tensor([len(sockets)], device=device)
        distributed.all_reduce(arrived, group=group)
        if arrived.item() < size - 1:
            raise ModelError(
                "the processes of a tensor_parallel group must be on one machine, with one user "
                "and one temporary folder"
            )
        return processes.accept(listener, size) if listener else sockets
