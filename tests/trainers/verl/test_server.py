"""The server and the checks of the settings, called directly."""

import asyncio
from importlib import import_module

import numpy as np
import pytest

from rollout import ModelError, RequestError
from tests.tiny import open_engine

import_module("tests.trainers.verl.cpu_platform")

from verl.workers.config import (  # noqa: E402
    CheckpointEngineConfig,
    FSDPEngineConfig,
    HFModelConfig,
    RolloutConfig,
)
from verl.workers.rollout.replica import RolloutMode, get_rollout_replica_class  # noqa: E402

from rollout.integrations.verl import settings  # noqa: E402
from rollout.integrations.verl.aligned import AlignedEngine  # noqa: E402
from rollout.integrations.verl.server import Server  # noqa: E402

PROMPT = [5, 6, 7, 8]


def rollout_config(**changes):
    defaults = {"tensor_model_parallel_size": 1, "max_num_seqs": 8, "response_length": 9}
    return RolloutConfig(name="rollout", **defaults | {"dtype": "float32"} | changes)


def start(folder, overrides=None, **changes):
    model = HFModelConfig(path=str(folder), override_config=overrides or {})
    return Server(rollout_config(ignore_eos=True, **changes), model, RolloutMode.STANDALONE, 0)


def generate(server, prompt=PROMPT, **sampling):
    return asyncio.run(server.generate("id", prompt, {"logprobs": True} | sampling))


def test_equal_calls_draw_distinct_samples_which_another_run_repeats(policy):
    def group(server):
        return [tuple(generate(server).token_ids) for _ in range(4)]

    first = group(start(policy))
    assert len(set(first)) == 4
    assert first == group(start(policy)) != group(start(policy, seed=1))


@pytest.mark.parametrize(
    ("length", "sampling", "drawn"),
    [
        (4, {}, 9),
        (516, {}, 5),
        (600, {}, 1),
        (4, {"max_tokens": 20}, 20),
        (4, {"max_new_tokens": 2}, 2),
    ],
)
def test_a_sample_is_as_long_as_verl_has_room_for(policy, length, sampling, drawn):
    assert len(generate(start(policy), [1] * length, **sampling).token_ids) == drawn


def test_logprobs_are_of_the_distribution_that_the_config_names(policy):
    processed = generate(start(policy), top_k=1, temperature=0.5)
    tempered = generate(start(policy, logprobs_mode="tempered"), top_k=1, temperature=0.5)
    with open_engine(policy) as engine:
        (score,) = engine.logprob([PROMPT], [tempered.token_ids], temperature=0.5)
    assert set(np.exp(processed.log_probs).round(6)) <= {1, 0.5}  # Two ids have equal logits.
    assert processed.log_probs != tempered.log_probs == score.logprobs


def test_the_models_overrides_reach_the_engine(policy):
    plain, changed = (start(policy, each) for each in ({}, {"rms_norm_eps": 0.5}))
    assert generate(plain).log_probs != generate(changed).log_probs


def test_a_teachers_scores_lie_at_the_position_before_their_token(policy):
    server = start(policy)
    with open_engine(policy) as engine:
        (score,) = engine.logprob([PROMPT[:1]], [PROMPT[1:]], top_logprobs=2)
    own, top = (generate(server, max_tokens=1, prompt_logprobs=n).extra_fields for n in (0, 2))
    assert own["prompt_ids"] == [[6], [7], [8], [0]]
    assert np.ravel(own["prompt_logprobs"]).tolist() == [*score.logprobs, 0]
    assert top["prompt_ids"] == [*score.top_ids.tolist(), [0, 0]]
    assert top["prompt_logprobs"] == [*score.top_logprobs.tolist(), [0, 0]]


def test_after_an_abort_a_request_waits_or_is_rejected(policy):
    async def play(server):
        def call(**sampling):
            return asyncio.ensure_future(server.generate("id", PROMPT, sampling))

        running = call(max_tokens=2000)
        await asyncio.sleep(0)
        await server.abort_all_requests(reject_request=True)
        reasons = [(await each).stop_reason for each in (running, call())]
        await server.abort_all_requests()
        waiting = call()
        assert not (await asyncio.wait([waiting], timeout=0.2))[0]
        await server.resume_generation()
        return [*reasons, (await waiting).stop_reason]

    assert asyncio.run(play(start(policy))) == ["aborted", "aborted", "completed"]


def test_a_request_that_cannot_be_kept_is_refused_by_name(policy):
    server = start(policy)
    with pytest.raises(RequestError, match="bad_words"):
        generate(server, bad_words=["a"])
    with pytest.raises(RequestError, match="image_data"):
        asyncio.run(server.generate("id", PROMPT, {}, image_data=[object()], video_data=None))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"data_parallel_size": 2}, "data_parallel_size"),
        ({"pipeline_model_parallel_size": 2}, "pipeline_model_parallel_size"),
        ({"quantization": "torchao"}, "quantization"),
        ({"profiler": {"enable": True}}, "profiler.enable"),
        ({"logprobs_mode": "raw_logits"}, "raw_logits"),
        ({"checkpoint_engine": CheckpointEngineConfig(backend="nccl")}, "lora.merge"),
    ],
)
def test_an_unsupported_rollout_setting_is_refused_by_name(policy, changes, named):
    with pytest.raises(ModelError, match=named):
        settings.check_rollout(
            rollout_config(**changes), HFModelConfig(path=str(policy), lora_rank=4)
        )


def test_an_unsupported_replica_is_refused_by_name():
    replica = get_rollout_replica_class("rollout")
    with pytest.raises(ModelError, match="reward model"):
        replica(0, rollout_config(), None, is_reward_model=True)
    with pytest.raises(ModelError, match="one node"):
        replica(0, rollout_config(tensor_model_parallel_size=4), None, gpus_per_node=2)


def test_what_would_open_a_gap_is_refused_or_warned_of(policy):
    model = HFModelConfig(path=str(policy), use_liger=True, use_fused_kernels=True)
    with pytest.raises(ModelError, match=r"use_fused_kernels; model\.use_liger; ulysses"):
        AlignedEngine(model, FSDPEngineConfig(ulysses_sequence_parallel_size=2))
    setattr(model.hf_config, settings.ALIGNED_DTYPE, "float32")
    with pytest.raises(ModelError, match=r"rollout\.dtype=bfloat16"):
        settings.check_alignment(rollout_config(dtype="bfloat16"), model)
    fp8 = rollout_config(engine_kwargs={"rollout": {"kv_dtype": "fp8"}})
    with pytest.raises(ModelError, match="kv_dtype"):
        settings.check_alignment(fp8, model)
    with pytest.warns(UserWarning, match="logprobs_mode=tempered"):
        settings.check_alignment(rollout_config(top_p=0.9), model)
