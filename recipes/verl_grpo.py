"""The task of grpo.py under verl's own entry point, on one GPU. Arguments are more overrides."""

import re
import subprocess
import sys
import tempfile
from typing import Any

from pyarrow import Table, parquet

from recipes.grpo import GROUP, HELD_OUT, MAX_TOKENS, PROMPTS_PER_STEP, TRAINING

# The first two lines are all that differs from a run on vLLM.
OVERRIDES = f"""
    actor_rollout_ref.rollout.name=rollout
    actor_rollout_ref.model.external_lib=rollout.integrations.verl.aligned
    actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct
    actor_rollout_ref.rollout.tensor_model_parallel_size=1
    actor_rollout_ref.rollout.n={GROUP}
    actor_rollout_ref.rollout.calculate_log_probs=True
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=48
    actor_rollout_ref.rollout.agent.num_workers=1
    actor_rollout_ref.actor.ppo_mini_batch_size={PROMPTS_PER_STEP}
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=48
    actor_rollout_ref.actor.optim.lr=2e-5
    algorithm.adv_estimator=grpo
    data.train_batch_size={PROMPTS_PER_STEP}
    data.max_prompt_length=128
    data.max_response_length={MAX_TOKENS}
    reward.custom_reward_function.path={__file__}
    trainer.logger=[console]
    trainer.n_gpus_per_node=1
    trainer.total_training_steps=12
    trainer.test_freq=12
""".split()


def compute_score(solution_str: str, ground_truth: str, **others: Any) -> float:
    return float(re.findall(r"\d+", solution_str)[-1:] == [ground_truth])


def write_sums(sums: list[tuple[int, int]], path: str) -> str:
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"What is {a} + {b}?"}],
            "reward_model": {"style": "rule", "ground_truth": str(a + b)},
        }
        for a, b in sums
    ]
    parquet.write_table(Table.from_pylist(rows), path)
    return path


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = [
            f"data.train_files={write_sums(TRAINING, f'{folder}/train.parquet')}",
            f"data.val_files={write_sums(HELD_OUT, f'{folder}/val.parquet')}",
        ]
        command = [sys.executable, "-m", "verl.trainer.main_ppo", *OVERRIDES, *data, *sys.argv[1:]]
        sys.exit(subprocess.call(command))


if __name__ == "__main__":
    main()
