import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from tests.tiny import tiny_model, tiny_tokenizer

HERE = Path(__file__).parent
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
ENVIRONMENT = {
    "VERL_USE_EXTERNAL_MODULES": "tests.trainers.verl.cpu_platform",
    "PYTHONPATH": str(HERE.parents[2]),
    "HYDRA_FULL_ERROR": "1", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0", "WANDB_MODE": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_DEDUP_LOGS": "0", "GLOO_SOCKET_IFNAME": "lo",
    "RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0",
}  # fmt: skip
# "~" stands for `actor_rollout_ref.`. The first two settings are all that a user changes.
SETTINGS = """
    ~rollout.name=rollout ~model.external_lib=rollout.integrations.verl.aligned
    ~model.path={model} ~rollout.tensor_model_parallel_size=1 ~rollout.n=4 ~rollout.temperature=0.8
    ~rollout.calculate_log_probs=True ~rollout.agent.num_workers=1 ~rollout.max_num_seqs=32
    ~rollout.log_prob_micro_batch_size_per_gpu=8 ~ref.log_prob_micro_batch_size_per_gpu=8
    ~actor.ppo_mini_batch_size=4 ~actor.ppo_micro_batch_size_per_gpu=4 ~actor.optim.lr=1e-3
    algorithm.adv_estimator=grpo data.train_files={data} data.val_files={data}
    data.train_batch_size=4 data.max_prompt_length=64 data.max_response_length=24
    data.dataloader_num_workers=0 data.seed=0
    reward.num_workers=1 reward.custom_reward_function.path={here}/task.py
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    trainer.device=cpu trainer.logger=[console] trainer.n_gpus_per_node=1
    trainer.total_training_steps=3 trainer.val_before_train=False
    trainer.default_local_dir={work}/checkpoints hydra.run.dir={work}/hydra
    ray_kwargs.ray_init.num_cpus=32 +ray_kwargs.ray_init.num_gpus=2
    +ray_kwargs.ray_init.include_dashboard=False +ray_kwargs.ray_init._temp_dir={ray}
    +ray_kwargs.ray_init._node_ip_address=127.0.0.1
    +ray_kwargs.ray_init.object_store_memory=100000000
"""


def saved_model(folder, seed):
    """A large feature of every token makes tool calls and ends of turn frequent."""
    model, tokenizer = tiny_model(seed), tiny_tokenizer()
    tokenizer.add_tokens([CALL])
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<e>"})
    tokenizer.chat_template = TEMPLATE
    model.model.embed_tokens.weight.data[:, 0], model.lm_head.weight.data[:, 0] = 12, 0
    model.model.norm.weight.data[0] = 1
    frequent = tokenizer.convert_tokens_to_ids([CALL, "<|im_end|>"])
    model.lm_head.weight.data[frequent] = 0
    model.lm_head.weight.data[frequent, 0] = 1.5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def policy(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("policy"), 0)


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return saved_model(tmp_path_factory.mktemp("teacher"), 1)


@pytest.fixture
def main_ppo(policy, tmp_path):
    """Runs verl's own entry point with these overrides, and returns each step's metrics."""
    data = tmp_path / "data.parquet"
    prompts = [[{"role": "user", "content": f"{n} + 2?" + " Say." * (n % 3)}] for n in range(32)]
    common = {"data_source": "sums", "reward_model": {"style": "rule", "ground_truth": ""}}
    rows = [{"prompt": each, "extra_info": {"index": 0}, **common} for each in prompts]
    pd.DataFrame(rows).to_parquet(data)

    def run(overrides):
        with tempfile.TemporaryDirectory() as ray:  # A socket's path must be short.
            paths = {"model": policy, "data": data, "work": tmp_path, "here": HERE, "ray": ray}
            words = f"{SETTINGS} {overrides}".format(**paths).replace("~", "actor_rollout_ref.")
            done = subprocess.run(
                [sys.executable, "-m", "verl.trainer.main_ppo", *words.split()],
                env=os.environ | ENVIRONMENT, cwd=tmp_path, text=True, timeout=550,
                stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
            )  # fmt: skip
        (tmp_path / "log").write_text(done.stdout)
        if done.returncode:
            pytest.fail("\n".join(dict.fromkeys(re.findall(r"\w+Error: .*", done.stdout))), False)
        lines = re.findall(r"\bstep:\d+ - .*", done.stdout)
        number = r"(?:np\.\w+\()?(-?[\d.]+(?:e-?\d+)?|nan)"
        return [
            {name: float(value) for name, value in re.findall(rf"([\w/@]+):{number}", line)}
            for line in lines
        ]

    return run
