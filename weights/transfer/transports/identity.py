"""Where one end of a transfer runs, which decides the transports that can reach it."""

import os
from dataclasses import dataclass

import torch

from rollout.errors import TransferError


@dataclass(frozen=True)
class DeviceIdentity:
    gpu: str | None  # Its UUID.
    process: str
    nccl_host: str | None

    @classmethod
    def of(cls, device: torch.device) -> "DeviceIdentity":
        on_gpu = device.type == "cuda"
        gpu = str(torch.cuda.get_device_properties(device).uuid) if on_gpu else None
        return cls(gpu, f"{os.uname().nodename} {os.getpid()}", os.environ.get("NCCL_HOSTID"))


def check_reach(transport: str, sender: DeviceIdentity, engine: DeviceIdentity) -> None:
    """Refuses before any rank waits for another."""
    if transport != "gloo" and engine.gpu is None:
        raise TransferError(f'{transport!r} needs an engine on a GPU; use "gloo"')
    if transport == "ipc" and sender.gpu != engine.gpu:
        raise TransferError('"ipc" needs the sender on the engine\'s GPU; use "nccl"')
    if transport == "ipc" and sender.process == engine.process:
        raise TransferError('"ipc" needs two processes; within one, call update_weights()')
    if transport == "nccl" and (sender.gpu, sender.nccl_host) == (engine.gpu, engine.nccl_host):
        raise TransferError('NCCL refuses two ranks on one GPU; use "ipc"')
