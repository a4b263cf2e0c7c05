"""Lets verl run on a CPU, which it does not support. Ray is told of GPUs that nothing uses."""

import asyncio
import contextlib
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
from verl.plugin.platform import platform_manager
from verl.plugin.platform.platform_cuda import PlatformCUDA


def answer(value):
    return lambda *arguments, **named: value


IGNORED = "empty_cache", "synchronize", "set_device", "manual_seed", "manual_seed_all"
MEMORY = "memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"


class CpuPlatform(PlatformCUDA):
    device_name, vendor_name = "cpu", "generic"
    device_module = SimpleNamespace(
        **dict.fromkeys((*IGNORED, "reset_peak_memory_stats"), answer(None)),
        **dict.fromkeys(MEMORY, answer(0)),
        is_available=answer(True), device_count=answer(1), current_device=answer("cpu"),
        get_device_name=answer("CPU"), mem_get_info=answer((1, 1)),
        get_rng_state=torch.get_rng_state, set_rng_state=torch.set_rng_state,
    )  # fmt: skip
    is_available = is_platform_available = answer(True)
    set_device = synchronize = empty_cache = set_allocator_settings = answer(None)
    manual_seed = manual_seed_all = answer(None)
    current_device, communication_backend_name = answer("cpu"), answer("gloo")
    nvtx_range = answer(contextlib.nullcontext())


platform_manager.set_platform(CpuPlatform())

# These modules ask for the platform as they are imported.
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry  # noqa: E402
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead  # noqa: E402
from verl.workers.engine.fsdp import transformer_impl  # noqa: E402
from verl.workers.rollout import base, replica  # noqa: E402

EngineRegistry.register("language_model", "fsdp2", "cpu")(FSDPEngineWithLMHead)
transformer_impl.CPUOffloadPolicy = answer(torch.distributed.fsdp.CPUOffloadPolicy(False))
init_with_gloo = partial(torch.distributed.init_process_group, "gloo")
torch.distributed.init_process_group = lambda backend, **named: init_with_gloo(**named)

# For a teacher, ours also goes by this name.
replica.RolloutReplicaRegistry.register(
    "sglang", partial(replica.RolloutReplicaRegistry.get, "rollout")
)
base._ROLLOUT_REGISTRY["sglang", "async"] = "rollout.integrations.verl.adapter.ServerAdapter"


@CheckpointEngineRegistry.register("files")
class FileCheckpointEngine(CheckpointEngine):
    """Stands in for NCCL's. Like it, it yields views into a bucket that it reuses."""

    prepare = init_process_group = finalize = answer(None)

    def __init__(self, bucket_size, folder, is_master=False):
        self._folder, self._is_master = Path(folder), is_master

    @classmethod
    def build_topology(cls, senders, receivers, metadata):
        return {}, {}

    async def send_weights(self, weights, global_steps=None):
        tensors = {name: tensor.clone() for name, tensor in weights}
        if self._is_master:
            torch.save(tensors, self._folder / "partial")
            os.rename(self._folder / "partial", self._folder / f"weights-{global_steps}")

    async def receive_weights(self, global_steps=None):
        while not (path := self._folder / f"weights-{global_steps}").exists():
            await asyncio.sleep(0.05)
        tensors = torch.load(path)
        bucket = torch.empty(max(each.numel() for each in tensors.values()))
        for name, tensor in tensors.items():
            yield name, bucket[: tensor.numel()].view(tensor.shape).copy_(tensor)
