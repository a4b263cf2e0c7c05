"""An aligned model under DDP and FSDP2, on two real ranks."""

import pytest
import torch

from rollout import train
from rollout.weights.names import plain_name
from tests.processes import Child
from tests.train.ranks import Rank, policy, share


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, device):
    store = tmp_path_factory.mktemp("ranks") / "store"
    with Child(Rank, store, 0, 2, device) as first, Child(Rank, store, 1, 2, device) as second:
        yield first, second


@pytest.mark.parametrize(
    ("wrapping", "dtype"),
    [
        ("ddp", "bfloat16"),
        ("fsdp2", "float32"),
        ("fsdp2-checkpointed", "bfloat16"),
        ("ddp-moe", "float32"),
        ("fsdp2-moe", "bfloat16"),
        ("fsdp2-recurrent", "bfloat16"),
    ],
)
def test_ranks_keep_the_bits_and_average_their_gradients(ranks, device, wrapping, dtype):
    for rank in ranks:
        rank.start("step", wrapping, dtype)
    alone = train.align(policy(wrapping).to(device), dtype=dtype)
    for index in range(2):
        (train.logprob(alone, *share(index))[0].sum() / 2).backward()
    for gradients, (before, after) in [rank.finish() for rank in ranks]:
        assert before[0] == before[1] != after[0] == after[1]
        for name, parameter in alone.named_parameters():
            exact = parameter.grad.cpu()
            error = (torch.from_numpy(gradients[plain_name(name)]) - exact).norm() / exact.norm()
            assert error < 4 * torch.finfo(getattr(torch, dtype)).eps + 1e-5, name


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_warning_where_fsdp_rounds_an_adapter_before_its_merge(ranks, dtype):
    for rank in ranks:
        rank.start("warnings_with_lora", dtype)
    assert [bool(rank.finish()) for rank in ranks] == [dtype == "bfloat16"] * 2


def test_an_unmerged_adapter_keeps_the_bits_under_mixed_precision(ranks):
    for rank in ranks:
        rank.start("logprobs_with_an_adapter", "bfloat16")
    for sampler, trainer in [rank.finish() for rank in ranks]:
        assert sampler == trainer
