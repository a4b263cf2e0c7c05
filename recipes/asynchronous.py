"""GRPO with the engine in a process of its own, sampling the next batch while this one trains.

Weights are pushed as soon as they exist, over NCCL or on a CPU over gloo, and take effect between
two tokens of whatever is being sampled. So the rollouts are a step stale: the logprob gap is that
alone, and the clipped ratio corrects for it.
"""

import multiprocessing
import os
import time
from multiprocessing.connection import Connection

import torch
from accelerate import Accelerator

from recipes import grpo
from rollout import Engine, WeightSender


def run_sampler(model: str, trainer: Connection) -> None:
    """Answers each step number with that step's rollouts, and None with the held-out reward."""
    device = f"cuda:{torch.cuda.device_count() - 1}" if torch.cuda.is_available() else "cpu"
    share_one_machine("sampler")
    with Engine(model, device=device, load="empty", kv_tokens=16_384) as engine:
        trainer.send(engine.listen())
        while (step := trainer.recv()) != "stop":
            if step is None:
                trainer.send(grpo.held_out_reward(engine))
            else:
                start = time.perf_counter()
                rollouts, rewards = grpo.sample_step(engine, step)
                trainer.send((rollouts, rewards.tolist(), time.perf_counter() - start))


def share_one_machine(role: str) -> None:
    if torch.cuda.device_count() == 1:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=role, NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))


def main() -> None:
    arguments = grpo.argument_parser(__doc__).parse_args()
    context = multiprocessing.get_context("spawn")
    sampler, theirs = context.Pipe()
    process = context.Process(target=run_sampler, args=(arguments.model, theirs), daemon=True)
    process.start()
    theirs.close()

    share_one_machine("trainer")
    accelerator = Accelerator()
    model, optimizer = accelerator.prepare(*grpo.load_policy(arguments.model, accelerator.device))
    on_gpu = accelerator.device.type == "cuda"
    with WeightSender(sampler.recv(), transport="nccl" if on_gpu else "gloo") as sender:
        sender.send(model, version=0)
        sampler.send(None)
        before = sampler.recv()

        sampler.send(1)
        for step in range(1, arguments.steps + 1):
            rollouts, reward_lists, seconds = sampler.recv()
            if step < arguments.steps:
                sampler.send(step + 1)
            rewards = torch.tensor(reward_lists)
            gap = grpo.train_step(model, optimizer, rollouts, rewards, accelerator.backward)
            sender.send(model, version=step)
            grpo.log_step(step, rollouts, rewards, seconds, gap)

    sampler.send(None)
    print(f"held-out reward {before:.2f} -> {sampler.recv():.2f}")
    sampler.send("stop")
    process.join()


if __name__ == "__main__":
    main()
