"""Starts a process for each rank but the first, and connects ranks in a private folder."""

import os
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import torch

from rollout.errors import ModelError

_START_SECONDS = 600


@contextmanager
def listening() -> Iterator[socket.socket]:
    """A Unix socket that only this user can reach, until the ranks have connected."""
    with TemporaryDirectory(prefix="rollout-") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(os.path.join(folder, "ranks"))
        listener.listen(1024)
        yield listener


def connect(path: str, rank: int) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
        connection.sendall(rank.to_bytes(2))
    except OSError:
        connection.close()
        raise
    return connection


def accept(
    listener: socket.socket, size: int, check: Callable[[], None] = lambda: None
) -> dict[int, socket.socket]:
    sockets: dict[int, socket.socket] = {}
    deadline = time.monotonic() + _START_SECONDS
    listener.settimeout(0.1)
    while len(sockets) < size - 1:
        check()
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            if time.monotonic() > deadline:
                raise ModelError(f"the other ranks did not start in {_START_SECONDS} s") from None
        else:
            sockets[int.from_bytes(connection.recv(2, socket.MSG_WAITALL))] = connection
    return sockets


def start_workers(
    devices: Sequence[torch.device],
) -> tuple[dict[int, socket.socket], list[subprocess.Popen[bytes]]]:
    """They run none of the caller's program, and Ctrl-C at its terminal does not reach them."""
    processes: list[subprocess.Popen[bytes]] = []

    def check() -> None:
        for rank, process in enumerate(processes, 1):
            if (status := process.poll()) is not None:
                raise ModelError(f"rank {rank} ended at its start, with status {status}")

    try:
        with listening() as listener:
            for rank, device in list(enumerate(devices))[1:]:
                environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
                if device.type == "cuda" and device in devices[:rank]:
                    environment["NCCL_HOSTID"] = uuid.uuid4().hex  # Or NCCL refuses to share a GPU.
                words = [listener.getsockname(), rank, len(devices), device]
                command = [sys.executable, "-P", "-m", "rollout.engine.parallel", *map(str, words)]
                processes.append(
                    subprocess.Popen(
                        command, stdin=subprocess.DEVNULL, env=environment, start_new_session=True
                    )
                )
            return accept(listener, len(devices), check), processes
    except BaseException:
        for process in processes:
            process.kill()
            process.wait()
        raise
