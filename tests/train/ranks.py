"""One rank of a data-parallel trainer."""

import warnings

import torch
import torch.distributed as dist

from rollout import train
from rollout.weights.entry import whole
from rollout.weights.names import plain_name
from tests.tiny import open_engine, random_ids, tiny_model
from tests.variants import variant_model
from tests.weights.actors import lora_model


def share(rank):
    """Two completions of one prompt."""
    return [random_ids(3 + 70 * rank)] * 2, [random_ids(9 - rank, seed=1), random_ids(4)]


def policy(wrapping):
    if wrapping.endswith("-moe"):
        return variant_model("granitemoe").train()
    if wrapping.endswith("-recurrent"):
        return variant_model("qwen3.5-moe").train()
    return tiny_model(0, "qwen2", tie_word_embeddings=True).train()


class Rank:
    def __init__(self, store, rank, size, device):
        torch.set_num_threads(1)
        backend = "gloo" if device == "cpu" else "nccl"
        dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size)
        self._rank, self._device = rank, device

    def step(self, wrapping, dtype):
        """Returns the gradients, and both sides' logprobs before and after the step."""
        model = self._wrapped(wrapping, dtype)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with open_engine(model, self._device, dtype=dtype, cuda_graphs=False) as engine:
            before, _ = train.logprob(model, *share(self._rank))
            pairs = [(before.tolist(), engine.logprob(*share(self._rank))[0].logprobs)]
            before.sum().backward()
            gradients = {
                plain_name(name): whole(each.grad).cpu().numpy()
                for name, each in model.named_parameters()
            }
            optimizer.step()
            engine.update_weights(model)
            with torch.no_grad():
                after, _ = train.logprob(model, *share(self._rank))
            pairs.append((after.tolist(), engine.logprob(*share(self._rank))[0].logprobs))
        return gradients, pairs

    def logprobs_with_an_adapter(self, dtype):
        model = train.align(self._wrapped("fsdp2-lora", dtype), dtype=dtype, lora="adapter")
        with open_engine(tiny_model(), self._device, dtype=dtype, max_adapters=1) as engine:
            engine.load_adapter("a", model)
            score, _ = engine.logprob(*share(self._rank), adapter="a")
        logprobs, _ = train.logprob(model, *share(self._rank))
        logprobs.sum().backward()
        return score.logprobs, logprobs.tolist()

    def warnings_with_lora(self, dtype):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train.logprob(self._wrapped("fsdp2-lora", dtype), *share(self._rank))
        return [str(each.message) for each in caught if "LoRA" in str(each.message)]

    def _wrapped(self, wrapping, dtype):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        model = (lora_model(0) if wrapping == "fsdp2-lora" else policy(wrapping)).to(self._device)
        if wrapping.startswith("ddp"):
            return torch.nn.parallel.DistributedDataParallel(train.align(model, dtype=dtype))
        if wrapping == "fsdp2-checkpointed":
            model.gradient_checkpointing_enable()
        mesh = init_device_mesh(self._device, (dist.get_world_size(),))
        precision = MixedPrecisionPolicy(getattr(torch, dtype), torch.float32)
        layers = [each for each in model.modules() if "DecoderLayer" in type(each).__name__]
        for module in (*layers, model):
            fully_shard(module, mesh=mesh, mp_policy=precision)
        return train.align(model, dtype=dtype)
