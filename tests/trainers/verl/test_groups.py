"""verl's own micro-batches, once the aligned engine has sorted the batch."""

import pytest
import torch
import torch.distributed as dist
from tensordict import TensorDict
from verl.utils import tensordict_utils
from verl.workers.engine.utils import postprocess_batch_func, prepare_micro_batches

import tests.trainers.verl.cpu_platform  # noqa: F401
from rollout.integrations.verl import groups


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(groups, "get_device_id", lambda: "cpu")
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def nested(rows):
    return torch.nested.as_nested_tensor([torch.tensor(row) for row in rows], layout=torch.jagged)


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 4}, [4] * 3),
        ({"use_dynamic_bsz": True, "max_token_len_per_gpu": 140}, [4] * 3),
        ({"use_dynamic_bsz": True, "max_token_len_per_gpu": 70}, [2] * 6),
    ],
)
def test_a_micro_batch_has_one_prompt_and_the_outputs_keep_their_order(settings, sizes, one_rank):
    responses = [[index] * (1 + index % 5) for index in range(12)]
    rows = [[index % 3] * 27 + each for index, each in enumerate(responses)]
    batch = TensorDict({"input_ids": nested(rows), "responses": nested(responses)}, len(rows))
    tensordict_utils.assign_non_tensor(batch, **settings)
    prompts = []

    def run(data):
        micro_batches, indices = prepare_micro_batches(data)
        prompts.extend(
            [int(row[0]) for row in each["input_ids"].unbind()] for each in micro_batches
        )
        outputs = [{"model_output": {"ids": each["input_ids"]}} for each in micro_batches]
        return postprocess_batch_func(outputs, indices, data)

    result = groups.in_groups(run, batch, None)
    assert [row.tolist() for row in result["model_output"]["ids"].unbind()] == rows
    assert [(len(each), len(set(each))) for each in prompts] == [(size, 1) for size in sizes]
