"""The driver's handle on a replica. It starts the server on the GPUs of the replica's workers."""

import asyncio
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.plugin.platform import get_platform
from verl.utils.device import get_resource_name
from verl.workers.rollout.replica import RolloutReplica

from rollout.integrations.verl import settings
from rollout.integrations.verl.server import Server


def server_name(rank: int) -> str:
    """By which the workers of a policy's replica find its server."""
    return f"rollout_server_{rank}"


class Replica(RolloutReplica):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        unsupported = {
            "a reward model; name another back end in reward.reward_model": self.is_reward_model,
            "a tensor_model_parallel_size above the GPUs of one node": self.nnodes > 1,
        }
        settings.refuse("rollout.name=rollout", unsupported)

    async def launch_servers(self) -> None:
        places = await asyncio.gather(*(each.__ray_call__.remote(_place) for each in self.workers))
        (node,), platform = {node for node, _ in places}, get_platform()
        environment = {
            **dict.fromkeys(platform.ray_noset_envvars(), "1"),
            **platform.rollout_env_vars(),
            "CUDA_VISIBLE_DEVICES": ",".join(gpu for _, gpu in places),
        }
        actor = ray.remote(Server).options(
            name=None if self.is_teacher_model else server_name(self.replica_rank),
            max_concurrency=2 * self.max_concurrency,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            runtime_env={"env_vars": environment},
        )
        arguments = self.config, self.model_config, self.rollout_mode, self.replica_rank
        server: Any = actor.remote(*arguments)
        self.servers, self._server_handle = [server], server
        # verl tells servers apart by address, and a loopback one is unique only on its node.
        self._server_address = f"{node}/{await server.address.remote()}"

    async def clear_kv_cache(self) -> None:
        """Nothing to do: every update empties the prefix cache, and a hit changes no bit."""

    async def start_profile(self, **options: Any) -> None:
        """Nothing to do: verl calls it when it profiles the trainer, and ours is refused."""

    async def stop_profile(self) -> None:
        """As `start_profile`."""


def _place(worker: object) -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), str(context.get_accelerator_ids()[get_resource_name()][0])
