"""One process of a trainer whose ranks are also those of an engine."""

import time
from unittest.mock import patch

import torch
import torch.distributed as dist

from rollout import Engine, SamplingParams, train
from rollout.engine.execution.model_runner import ModelRunner
from rollout.engine.parallel.group import TPGroup
from tests.parallel.workload import OPTIONS, answers
from tests.tiny import classifier, open_engine, saying, tiny_model, tiny_tokenizer
from tests.weights.actors import lora_model


class Rank:
    def __init__(self, store, rank, device):
        torch.set_num_threads(1)
        backend = "gloo" if device == "cpu" else "nccl"
        dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=2)
        self._device, self._delay = device, 0.05 * rank

    def open(self, options):
        options = OPTIONS | {"tensor_parallel": dist.group.WORLD, "max_adapters": 1} | options
        model = self._sharded(tiny_model(0))
        self._engine = open_engine(model, self._device, tokenizer=tiny_tokenizer(), **options)
        return isinstance(self._engine, Engine), self._engine.tokenizer.eos_token

    def update(self, seed, lazily):
        model = self._sharded(tiny_model(seed))
        pairs = ((name, each.full_tensor()) for name, each in model.named_parameters())
        return self._engine.update_weights(pairs if lazily else model), self._engine.version

    def broadcasts_amid_gathers(self):
        """How many the engine begins while this rank reads the source. Rank 1 is slow at that."""
        model, broadcast, counts = self._sharded(tiny_model(0)), TPGroup.broadcast, []

        def pairs():
            for name, each in model.named_parameters():
                with patch.object(
                    TPGroup, "broadcast", autospec=True, side_effect=broadcast
                ) as spy:
                    whole = each.full_tensor()
                    time.sleep(self._delay)
                counts.append(spy.call_count)
                yield name, whole

        self._engine.update_weights(pairs(), version=self._engine.version)
        return sum(counts)

    def steps_after_generate(self):
        """How many this rank begins once the call has returned. Rank 1 is slow to begin each."""
        run, begun = ModelRunner._run_model, []

        def slowly(runner):
            time.sleep(self._delay)
            begun.append(runner)
            return run(runner)

        settings = saying([5, 6, 7]) | {"max_tokens": 50, "stop_token_ids": [7]}
        with patch.object(ModelRunner, "_run_model", slowly):
            self._engine.generate([[1, 2]], SamplingParams(**settings))
            begun.clear()
            self._engine.pause(), self._engine.resume()
        return len(begun)

    def load_adapter(self):
        self._engine.load_adapter("a", self._sharded(lora_model(0)))
        return self._engine.adapters

    def answers(self, settings):
        return answers(self._engine, **settings)

    def diagnose(self, seed):
        return train.diagnose(
            train.align(self._sharded(tiny_model(seed)), like=self._engine), self._engine
        )

    def values(self, *pair):
        with open_engine(
            classifier("Token"), self._device, tensor_parallel=dist.group.WORLD
        ) as engine:
            return engine.value(*pair)

    def call(self, name, *arguments):
        return getattr(self._engine, name)(*arguments)

    def _sharded(self, model):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model.to(self._device), mesh=init_device_mesh(self._device, (2,)))
