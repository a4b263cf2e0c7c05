"""The demo's task under TRL. Only the import of `GRPOTrainer` differs from a plain TRL program."""

import re
import tempfile
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback
from trl import GRPOConfig

from recipes import grpo
from rollout.integrations.trl import GRPOTrainer


def reward(
    completions: list[str], completion_ids: list[list[int]], total: list[int], **_: Any
) -> list[float]:
    """Half for the right sum as the last number, and half for then ending the turn."""
    return [
        (re.findall(r"\d+", text)[-1:] == [str(right)])
        * (1.0 if len(ids) < grpo.MAX_TOKENS else 0.5)
        for text, ids, right in zip(completions, completion_ids, total, strict=True)
    ]


class Progress(PrinterCallback):  # type: ignore[misc]
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "reward" in logs:
            gap = logs["sampling/sampling_logp_difference/max"]
            print(f"step {state.global_step:2}  reward {logs['reward']:.2f}  logprob gap {gap:.2g}")


def main() -> None:
    arguments, on_gpu = grpo.argument_parser(__doc__).parse_args(), torch.cuda.is_available()
    rows = [{"prompt": grpo.PROMPT.format(*terms), "total": sum(terms)} for terms in grpo.TRAINING]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=arguments.steps,
            per_device_train_batch_size=grpo.PROMPTS_PER_STEP * grpo.GROUP,
            num_generations=grpo.GROUP,
            max_completion_length=grpo.MAX_TOKENS,
            learning_rate=2e-5,
            lr_scheduler_type="constant",
            use_cpu=not on_gpu,
            bf16=on_gpu,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(arguments.model, reward, config, Dataset.from_list(rows))
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(Progress)
        trainer.train()


if __name__ == "__main__":
    main()
