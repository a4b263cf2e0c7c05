"""SGLang's weight group: a process group of torch's, whose rank 0 is the trainer."""

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import PrefixStore, Store

from rollout import TransferError
from rollout.server.group import Group, nccl_device, tensor_specs
from rollout.server.settings import Settings
from rollout.server.sglang.bodies import Bucket, Join

_NCCL_ID_KEY = "0"  # A group numbers its communicators.


class TorchGroup(Group):
    def __init__(self, join: Join, settings: Settings) -> None:
        is_nccl = join.backend == "nccl"
        device = nccl_device(settings, 'use "gloo"') if is_nccl else torch.device("cpu")
        super().__init__(join.group_name, join, device, settings.transfer_timeout)
        self._gloo: Any = None
        with self._blaming_the_trainer("joining"):
            self._store: Store | None = self._in_time(self._connect)

    def receive(self, bucket: Bucket) -> list[tuple[str, Tensor]]:
        specs = tensor_specs(bucket.names, bucket.dtypes, bucket.shapes)
        sizes = [each.nbytes for each in specs]
        is_flat = bucket.load_format == "flattened_bucket"
        buffers = [self._allocate(size) for size in ([sum(sizes)] if is_flat else sizes)]
        with self._blaming_the_trainer("a broadcast in"):
            for buffer in buffers:
                self._broadcast(buffer)
        parts = buffers[0].split(sizes) if is_flat else buffers
        return [spec.named(part) for part, spec in zip(parts, specs, strict=True)]

    def close(self) -> None:
        super().close()
        self._gloo = self._store = None

    def _connect(self) -> Store:
        setup, store = self._setup, self._open_store()
        # The trainer adds the first prefix, and torch's `_new_process_group_helper` the others.
        for prefix in (self._name, f"{self._name}/", f"{setup.device.type}/"):
            store = PrefixStore(prefix, store)
        if setup.device.type == "cpu":
            timeout = timedelta(seconds=setup.timeout)
            self._gloo = torch.distributed.ProcessGroupGloo(store, setup.rank, setup.world, timeout)
        return store

    def _broadcast(self, buffer: Tensor) -> None:
        if self._gloo is not None:
            end = buffer[-2:].fill_(0xFF)  # A NaN. Gloo would not tell of a short broadcast.
            self._gloo.broadcast(buffer, 0).wait()
            if (end == 0xFF).all():
                raise TransferError("fewer bytes came than shapes and dtypes say, or NaN did")
            return
        store = self._store
        assert store is not None
        # The trainer makes its own communicator only at its first broadcast.
        nccl = self._nccl or self._open_nccl(self._in_time(lambda: store.get(_NCCL_ID_KEY)))
        nccl.broadcast(buffer)()
