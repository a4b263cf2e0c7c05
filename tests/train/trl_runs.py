"""Real TRL runs on a tiny model. They live in a child process, as TRL sets process-wide state."""

import os
import tempfile
import warnings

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
        self._folder = tempfile.TemporaryDirectory()
        self._defaults = {
            "max_steps": 3, "per_device_train_batch_size": 4 // size, "max_completion_length": 9,
            "learning_rate": 1e-3, "temperature": 0.8, "use_cpu": True, "bf16": False,
            "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True,
        }  # fmt: skip

    def build(self, model, settings, prompts=("one", "and two", "three, longer"), **named):
        from datasets import Dataset
        from transformers import AutoTokenizer

        from rollout.integrations.trl import GRPOConfig, GRPOTrainer

        def reward(completion_ids, **_):
            self.batches.append(completion_ids)
            return [float(sum(ids) % 7) for ids in completion_ids]

        self.batches, data = [], Dataset.from_dict({"prompt": list(prompts)})
        config = GRPOConfig(self._folder.name, **self._defaults | {"num_generations": 4} | settings)
        options = {"kv_tokens": 8192}
        named["processing_class"] = AutoTokenizer.from_pretrained(model)  # No image processor.
        self.trainer = GRPOTrainer(
            str(model), reward, config, data, data, engine_options=options, **named
        )

    def train(self, model, settings, named=None):
        self.build(model, settings, **named or {})
        self.trainer.train()
        logs = [each for each in self.trainer.state.log_history if GAP in each]
        return logs, self.batches, self.trainer.engine.stats()

    def micro_batches(self, model, settings, regroups):
        """Each one's optimiser step and its (prompt, completion) pairs; and the gradient norms."""
        self.build(model, settings, prompts=("one", "two", "six", "ten"))
        trainer, seen, own = self.trainer, [], self.trainer.compute_loss
        trainer._colocated.groups._is_allowed &= regroups

        def compute_loss(model, inputs, **named):
            pairs = zip(
                inputs["prompt_ids"].tolist(), inputs["completion_ids"].tolist(), strict=True
            )
            seen.append((trainer.state.global_step, list(pairs)))
            return own(model, inputs, **named)

        trainer.compute_loss = compute_loss
        trainer.train()
        return seen, [each["grad_norm"] for each in trainer.state.log_history if GAP in each]

    def train_another(self, kind, model, teacher, settings, with_lora=False):
        """Returns the logs of RLOO or distillation, and the engine's stats."""
        from datasets import Dataset
        from peft import LoraConfig

        from rollout.integrations import trl

        def reward(completion_ids, **_):
            return [float(sum(ids) % 7) for ids in completion_ids]

        config = getattr(trl, f"{kind}Config")(self._folder.name, **self._defaults | settings)
        data = Dataset.from_dict({"prompt": ["one", "and two", "three, longer", "4"]})
        self.trainer = getattr(trl, f"{kind}Trainer")(
            str(model), str(teacher) if teacher else reward, config, data, data,
            peft_config=LoraConfig(r=4, target_modules="all-linear") if with_lora else None,
            engine_options={"kv_tokens": 8192},
        )  # fmt: skip
        self.trainer.train()
        logs = [each for each in self.trainer.state.log_history if GAP in each]
        return logs, self.trainer.engine.stats()

    def train_with_lora(self, model, settings):
        from peft import LoraConfig

        config = LoraConfig(r=4, target_modules="all-linear")
        return self.train(model, {"beta": 0.1} | settings, {"peft_config": config})

    def train_with_a_tool(self, model, more):
        settings = {"max_completion_length": 200, "max_tool_calling_iterations": 2, "max_steps": 2}
        settings |= more
        prompts = [[{"role": "user", "content": text}] for text in ("one", "two")]
        return self.train(model, settings, {"prompts": prompts, "tools": [add]})

    def beside_trl(self, model, settings):
        """Logprobs and entropies of one batch by our method, and by TRL's own on the same ids."""
        import trl

        self.build(model, settings)
        trainer = self.trainer
        with trainer._colocated.aligned():
            batch = trainer._generate_and_score_completions([{"prompt": "one"}] * 4)
            ids, real = (
                torch.cat((batch[f"prompt_{name}"], batch[f"completion_{name}"]), 1)
                for name in ("ids", "mask")
            )
            inputs = trainer.model, ids, real, batch["completion_ids"].shape[1]
            options = {"compute_entropy": True, "sampling_mask": batch.get("sampling_mask")}
            ours = trainer._get_per_token_logps_and_entropies(*inputs, **options)
        theirs = trl.GRPOTrainer._get_per_token_logps_and_entropies(trainer, *inputs, **options)
        width = batch["sampling_mask"].shape[2] if "sampling_mask" in batch else None
        return *(torch.stack(each[:2]).detach().numpy() for each in (ours, theirs)), width

    def mask_width(self):
        return self.trainer._buffered_inputs[0]["sampling_mask"].shape[2]

    def warnings_of(self, model, settings):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.build(model, settings)
        return " ".join(str(each.message) for each in caught)

    def resume(self, step):
        self.batches.clear()
        self.trainer.train(resume_from_checkpoint=f"{self._folder.name}/checkpoint-{step}")
        return self.batches

    def train_anew(self, model, settings, from_step=None):
        """A new trainer's samples, last weights and warnings. It may start at a checkpoint."""
        self.build(model, settings)
        checkpoint = from_step and f"{self._folder.name}/checkpoint-{from_step}"
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.trainer.train(resume_from_checkpoint=checkpoint)
        warned = [text for each in caught if "TRL does not save" in (text := str(each.message))]
        return self.batches, [each.tolist() for each in self.trainer.model.parameters()], warned

    def evaluate_and_generate(self):
        gap = self.trainer.evaluate()[f"eval_{GAP}"]
        return gap, len(self.trainer.model.generate(torch.tensor([[1]]), max_new_tokens=2)[0])

    def warnings_under(self, model, version, without=None):
        from unittest.mock import patch

        import trl

        with (
            patch("trl.__version__", version),
            patch.object(trl, "GRPOTrainer", object if without else trl.GRPOTrainer),
        ):
            return self.warnings_of(model, {})
