"""Real TRL runs on a tiny model. They live in a child process, as TRL sets process-wide state."""

import os
import tempfile

import torch

GAP = "sampling/sampling_logp_difference/max"


def add(a: int) -> int:
    """Adds one.

    Args:
        a: The number.
    """
    return a + 1


class Runs:
    def __init__(self, rank=0, size=1, port=None):
        torch.set_num_threads(1)
        if size > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
            os.environ.update(LOCAL_WORLD_SIZE=str(size), OMP_NUM_THREADS="1")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        self._size, self._folder = size, tempfile.TemporaryDirectory()

    def build(self, model, settings, prompts=("one", "and two", "three, longer"), **named):
        from datasets import Dataset

        from rollout.integrations.trl import GRPOConfig, GRPOTrainer

        def reward(completion_ids, **_):
            self.batches.append(completion_ids)
            return [float(sum(ids) % 7) for ids in completion_ids]

        defaults = {
            "max_steps": 3, "per_device_train_batch_size": 4 // self._size, "num_generations": 4,
            "max_completion_length": 9, "learning_rate": 1e-3, "temperature": 0.8, "use_cpu": True,
            "bf16": False, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True,
        }  # fmt: skip
        self.batches, data = [], Dataset.from_dict({"prompt": list(prompts)})
        config = GRPOConfig(self._folder.name, **defaults | settings)
        options = {"kv_tokens": 8192}
        self.trainer = GRPOTrainer(
            str(model), reward, config, data, data, engine_options=options, **named
        )

    def train(self, model, settings, named=None):
        self.build(model, settings, **named or {})
        self.trainer.train()
        logs = [each for each in self.trainer.state.log_history if GAP in each]
        return logs, self.batches, self.trainer.engine.stats()

    def train_with_lora(self, model):
        from peft import LoraConfig

        config = LoraConfig(r=4, target_modules="all-linear")
        return self.train(model, {"beta": 0.1}, {"peft_config": config})

    def train_with_a_tool(self, model):
        settings = {"max_completion_length": 200, "max_tool_calling_iterations": 2, "max_steps": 2}
        prompts = [[{"role": "user", "content": text}] for text in ("one", "two")]
        return self.train(model, settings, {"prompts": prompts, "tools": [add]})

    def resume(self, step):
        self.batches.clear()
        self.trainer.train(resume_from_checkpoint=f"{self._folder.name}/checkpoint-{step}")
        return self.batches

    def evaluate_and_generate(self):
        gap = self.trainer.evaluate()[f"eval_{GAP}"]
        return gap, len(self.trainer.model.generate(torch.tensor([[1]]), max_new_tokens=2)[0])

    def warnings_under(self, model, version, without=None):
        import warnings
        from unittest.mock import patch

        import trl

        with warnings.catch_warnings(record=True) as caught, patch("trl.__version__", version):
            warnings.simplefilter("always")
            with patch.object(trl, "GRPOTrainer", object if without else trl.GRPOTrainer):
                self.build(model, {})
        return " ".join(str(each.message) for each in caught)
