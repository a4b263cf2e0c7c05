"""Tensor parallelism on the engine's own worker processes. On a GPU they share the one card."""

import os
import signal

import psutil
import pytest

from rollout import EngineStateError, SamplingParams
from tests.parallel.workload import OPTIONS, answers, shardable
from tests.tiny import open_engine, slow

WIDE = {"hidden_size": 256, "head_dim": 128, "num_attention_heads": 8, "num_key_value_heads": 4}


def workers(engine):
    return [each.pid for each in engine._loop.call(lambda core: core.worker.tp_group._processes)]


@pytest.mark.parametrize(
    ("variant", "weight_dtype", "size", "how"),
    [
        slow("qwen3", "auto", 4, signal.SIGKILL),
        ("qwen3-moe", "auto", 2, signal.SIGSTOP),
        slow("qwen3-moe-some-layers", "fp8", 2, signal.SIGKILL),
        slow("qwen3.5-moe", "auto", 2, signal.SIGKILL),
    ],
)
def test_the_bits_of_one_device_until_a_rank_is_lost(
    device, variant, weight_dtype, size, how, monkeypatch
):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    size = size if device == "cpu" else 2
    models = [shardable(variant, seed, **WIDE) for seed in (0, 1)]
    settings = {"return_experts": "moe" in variant}
    options = OPTIONS | {"weight_dtype": weight_dtype}
    with (
        open_engine(models[0], device, **options) as alone,
        open_engine(models[0], [device] * size, tensor_parallel=size, **options) as engine,
    ):
        assert answers(engine, **settings) == answers(alone, **settings)
        engine.sleep(2), engine.wake()
        engine.update_weights(models[1]), alone.update_weights(models[1])
        engine.sleep(1), engine.wake()
        assert answers(engine, **settings) == answers(alone, **settings)
        assert engine.checksums() == alone.checksums()

        pids, params = workers(engine), SamplingParams(seed=0, max_tokens=1000)
        deltas, received = iter(engine.submit([1], params).stream()), []
        received += next(deltas).token_ids
        os.kill(pids[-1], how)
        engine._loop.batcher.worker.tp_group._connections.timeout = 3
        cause = "has died" if how == signal.SIGKILL else "has not answered"
        with pytest.raises(EngineStateError, match=f"rank {size - 1} {cause}"):
            received.extend(token for each in deltas for token in each.token_ids)
        (whole,) = alone.generate([[1]], SamplingParams(seed=0, max_tokens=len(received)))
        assert received == whole.token_ids
    assert not any(map(psutil.pid_exists, pids))
