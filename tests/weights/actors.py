"""The engines and trainers that the transfer tests run in child processes."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist

from rollout import WeightSender
from rollout.weights.transfer.transports.registry import TRANSPORTS
from tests.tiny import open_engine, probe, tiny_model

BUCKET = 8192  # Smaller than most tensors of the tiny model.


class EngineProcess:
    def __init__(self, device):
        self._engine = open_engine(tiny_model(0), device)

    def probe(self):
        return probe(self._engine)

    def __getattr__(self, name):
        return getattr(self._engine, name)


class TrainerProcess:
    def connect(self, address, transport, timeout):
        self._transport = transport
        self._sender = WeightSender(
            address, transport=transport, bucket_bytes=BUCKET, timeout=timeout
        )

    def send(self, seed, times=1):
        model = tiny_model(seed).to("cpu" if self._transport == "gloo" else "cuda")
        return [self._sender.send(model) for _ in range(times)][-1]

    def send_and_fail(self, moment, signal_name):
        def fail(*_):
            os.kill(os.getpid(), getattr(signal, signal_name))

        def stream():
            for count, pair in enumerate(tiny_model(1).named_parameters()):
                if (moment, count) == ("before the first bucket", 0) or (moment, count) == (
                    "half-way",
                    12,
                ):
                    fail()
                if (moment, count) == ("in a collective", 12):
                    TRANSPORTS[self._transport].producer.send = fail
                yield pair

        self._sender.send(stream())


class Rank:
    """One of a trainer's ranks, with a default process group of its own."""

    def __init__(self, rank, world, folder):
        torch.set_num_threads(1)
        store = dist.FileStore(str(Path(folder) / "store"), world)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
        self._engine = open_engine(tiny_model(0))

    def connect(self, address):
        addresses = [address] if dist.get_rank() == 0 else []
        self._sender = WeightSender(addresses, transport="gloo", bucket_bytes=BUCKET)

    def send(self, wrapping, seed):
        return self._sender.send(self._wrap(wrapping, seed))

    def send_gathered(self, seed, misspell=None):
        """As verl does: the iterator itself runs a collective for each tensor."""
        model, gathered = self._wrap("fsdp2", seed), []

        def stream():
            for name, parameter in model.named_parameters():
                gathered.append(name)
                yield name + "x" * (name == misspell), parameter.full_tensor()

        self._sender.send(stream())
        return gathered

    def update_own_engine(self, wrapping, seed):
        self._engine.update_weights(self._wrap(wrapping, seed))
        return probe(self._engine)

    def _wrap(self, wrapping, seed):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = tiny_model(seed) if wrapping != "fsdp2-lora" else lora_model(seed)
        if wrapping == "ddp":
            return torch.nn.parallel.DistributedDataParallel(model)
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for layer in [each for each in model.modules() if "DecoderLayer" in type(each).__name__]:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)


def lora_model(seed):
    from peft import LoraConfig, get_peft_model

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return get_peft_model(tiny_model(seed), config)
