"""Each worker's way to its replica's server. The replica's first worker sends it the weights."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from functools import cached_property
from typing import Any

import ray
import torch
from torch import Tensor
from verl.utils.device import get_device_name
from verl.workers.rollout.base import BaseRollout

from rollout.integrations.verl import settings
from rollout.integrations.verl.replica import server_name
from rollout.weights.entry import tensor_entry
from rollout.weights.lora import stored_lora
from rollout.weights.peft_settings import check_settings
from rollout.weights.transfer.sender import WeightSender

_MOST_BUCKET_MIB = 256  # Ours stay allocated between updates, and a larger tensor goes in parts.
_TIMEOUT_SECONDS = 600


class ServerAdapter(BaseRollout):  # type: ignore[misc]
    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1
    ) -> None:
        super().__init__(config, model_config, device_mesh)
        settings.check_rollout(self.config, self.model_config)
        settings.check_alignment(self.config, self.model_config)
        replica, place = divmod(int(os.environ["RANK"]), self.config.tensor_model_parallel_size)
        self.replica_rank = replica if replica_rank < 0 else replica_rank
        self.is_leader_rank = place == 0

    async def resume(self, tags: list[str]) -> None:
        if self.is_leader_rank:
            await self._server.wake_up.remote(tags)

    async def release(self) -> None:
        if self.is_leader_rank:
            await self._server.sleep.remote()

    async def update_weights(
        self,
        weights: Any,
        wire_format: str = "named_tensors",
        *,
        global_steps: int | None = None,
        peft_config: dict[str, Any] | None = None,
        base_sync_done: bool = True,
    ) -> None:
        """Every worker reads all of `weights`, as that takes part in gathers and broadcasts."""
        settings.refuse("rollout.name=rollout", {wire_format: wire_format != "named_tensors"})
        if peft_config is not None and base_sync_done:
            check_settings(peft_config, "adapter")
            entries = {name: tensor_entry(name, tensor) for name, tensor in weights}
            if self.is_leader_rank:
                lora = stored_lora(peft_config, entries, "verl's update")
                await self._server.load_adapter.remote(lora, global_steps)
        elif isinstance(weights, AsyncIterator):
            pairs = _from_another_thread(weights, asyncio.get_running_loop())
            await asyncio.to_thread((await self._sender).send, pairs, version=global_steps)
        else:
            (await self._sender).send(iter(weights), version=global_steps)

    @cached_property
    def _server(self) -> Any:
        """It is started after this object is made."""
        return ray.get_actor(server_name(self.replica_rank))

    @cached_property
    def _sender(self) -> "asyncio.Task[WeightSender]":
        return asyncio.ensure_future(self._connect())

    async def _connect(self) -> WeightSender:
        """The leader is on the GPU of the engine's first rank."""
        on_gpu = get_device_name() == "cuda"
        wanted = self.config.checkpoint_engine.update_weights_bucket_megabytes
        return WeightSender(
            [await self._server.address.remote()] if self.is_leader_rank else [],
            transport="ipc" if on_gpu else "gloo",
            device=torch.cuda.current_device() if on_gpu else None,
            bucket_bytes=min(wanted, _MOST_BUCKET_MIB) << 20,
            timeout=_TIMEOUT_SECONDS,
        )


def _from_another_thread(
    pairs: AsyncIterator[tuple[str, Tensor]], event_loop: asyncio.AbstractEventLoop
) -> Iterator[tuple[str, Tensor]]:
    """One at a time, as each may lie in a bucket that the next one reuses."""

    async def take() -> tuple[str, Tensor] | None:
        return await anext(pairs, None)

    while pair := asyncio.run_coroutine_threadsafe(take(), event_loop).result():
        yield pair
