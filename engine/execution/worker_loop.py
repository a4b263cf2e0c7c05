"""How rank 0 and the other ranks agree on an engine, and how those then serve it."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import torch

from rollout.engine.execution.worker import Worker
from rollout.engine.fingerprint import fingerprint
from rollout.engine.options import Options
from rollout.engine.parallel import rendezvous
from rollout.engine.parallel.collectives import new_unique_id
from rollout.engine.parallel.group import TPGroup
from rollout.engine.parallel.shard import build_shard
from rollout.engine.parallel.sharded_store import ShardedStore
from rollout.errors import ModelError
from rollout.weights.transfer.transports.identity import DeviceIdentity


def start_tp_group(config: Any, devices: Sequence[torch.device]) -> TPGroup:
    """With this process as rank 0, and a new one for each other device."""
    if len(devices) == 1:
        return TPGroup()
    build_shard(config, torch.float32, len(devices))  # Refuses before any starts.
    return rendezvous.with_new_processes(devices)


def initialize(tp_group: TPGroup, config: Any, options: Options) -> Options:
    """Returns the options with a `memory` that every rank has."""
    tp_group.send((json.dumps(config.to_dict()), options))
    others = tp_group.receive(tuple[str, DeviceIdentity])
    fingerprints, identities = zip(_description(options), *others, strict=True)
    if len(set(fingerprints)) > 1:
        raise ModelError(f"the ranks would not compute alike: {sorted(set(fingerprints))}")
    gpus = [each.gpu for each in identities if each.gpu]
    if len({(each.gpu, each.nccl_host) for each in identities}) < len(gpus):
        raise ModelError("two ranks have one GPU: give each its own with device=")
    with TemporaryDirectory(prefix="rollout-") as folder:
        tp_group.send(unique_id := new_unique_id(options.device, os.path.join(folder, "store")))
        tp_group.join(unique_id, options.device)
        free = [_free_bytes(options.device), *tp_group.receive(int)]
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
            ((config, options),) = tp_group.receive(tuple[str, Options])
            options = replace(options, device=device)
            tp_group.send(_description(options))
            tp_group.join(tp_group.receive(str)[0], device)
            tp_group.send(_free_bytes(device))
            worker = Worker(AutoConfig.for_model(**json.loads(config)), options, None, tp_group)
            store = worker.store
            assert isinstance(store, ShardedStore)
            tp_group.serve(
                worker.policy.run, worker.policy.stage, worker.policy.run_again, worker.offload,
                worker.discard, worker.wake, worker.store_adapter, store.spread, store.read_stored,
                store.wait_for_copies, *([worker.host_pool.transfer] if worker.host_pool else []),
            )  # fmt: skip
    finally:
        tp_group.close() if worker is None else worker.close()


def main() -> None:
    """A worker's process. It ends when its connection to rank 0 does."""
    folder, rank, size, device = sys.argv[1:]
    run(rendezvous.as_worker(folder, int(rank), int(size)), torch.device(device))
    os._exit(0)  # A thread may still be waiting for a rank that has gone.


def _description(options: Options) -> tuple[str, DeviceIdentity]:
    return fingerprint(options), DeviceIdentity.of(options.device)


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
