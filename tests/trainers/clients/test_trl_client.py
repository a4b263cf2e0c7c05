"""TRL's clients of a vLLM server, all but the weight group, which needs vLLM and a GPU."""

import asyncio
from types import SimpleNamespace

import aiohttp
import peft
import pytest
from trl import AsyncGRPOConfig
from trl.generation import vllm_client
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

from rollout import SamplingParams
from tests.tiny import EOS, random_ids, tiny_model

PROMPTS = [random_ids(5), random_ids(9)]
SETTINGS = {"n": 2, "temperature": 0.7, "max_tokens": 6}
SEED = {"generation_kwargs": {"seed": 3}}


@pytest.fixture
def connect(monkeypatch):
    """The client refuses to start without vLLM, though only its weight sender imports it."""
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    return vllm_client.VLLMClient


def assert_same(output, rollouts):
    assert output["prompt_ids"] == [each.prompt_ids for each in rollouts[:: SETTINGS["n"]]]
    assert output["completion_ids"] == [each.token_ids for each in rollouts]
    assert output["logprobs"] == [[[one] for one in each.logprobs] for each in rollouts]
    assert output["logprob_token_ids"] == [[[one] for one in each.token_ids] for each in rollouts]


def test_generate_and_chat(connect, url, served):
    client, params = connect(url), SamplingParams(**SETTINGS, seed=3)
    for prompts in (PROMPTS, ["Hi", "there"]):
        assert_same(client.generate(prompts, **SETTINGS, **SEED), served.generate(prompts, params))
    chats = [[{"role": "user", "content": each}] for each in ("Hi", "there")]
    assert_same(client.chat(chats, **SETTINGS, **SEED), served.generate(chats, params))
    (ids,) = client.generate(["Hi"], structured_outputs_regex="ab")["completion_ids"]
    assert served.tokenizer.decode(ids) == "ab<e>"


@pytest.mark.parametrize("reads_token_id", [False, True], ids=["before vLLM 0.32", "later"])
def test_sampling_masks(connect, masking_url, served, monkeypatch, reads_token_id):
    monkeypatch.setattr(vllm_client, "_HAS_GENERATE_LOGPROBS", reads_token_id)
    client, settings = connect(masking_url), SETTINGS | {"top_p": 0.9}
    config = client.get_server_info()["model_config"]
    assert (config["logprobs_mode"], config["return_sampling_mask"]) == ("processed_logprobs", True)
    output = client.generate(PROMPTS, **settings, **SEED, return_sampling_mask=True)
    params = SamplingParams(**settings, seed=3, logprob_mode="filtered", return_mask=True)
    assert_same(output, wanted := served.generate(PROMPTS, params))
    assert output["sampling_mask"] == [[ids.tolist() for ids in each.mask] for each in wanted]


def test_a_teachers_logprobs(connect, url, served):
    output = connect(url).get_sequence_logprobs(PROMPTS, [2, 2], top_logprobs=3)
    scores = served.logprob([p[:2] for p in PROMPTS], [p[2:] for p in PROMPTS], top_logprobs=3)
    assert output["actual_logprobs"] == [[[one] for one in each.logprobs] for each in scores]
    assert output["logprob_token_ids"] == [each.top_ids.tolist() for each in scores]
    assert output["logprobs"] == [each.top_logprobs.tolist() for each in scores]


def test_the_async_clients_control_and_adapters(connect, url, served, tmp_path):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(tiny_model(), config).save_pretrained(tmp_path)
    control, client = AsyncVLLMClient(url), connect(url)
    assert (control.get_dtype(), control.get_max_model_len()) == ("torch.float32", 2048)
    assert control.get_world_size() == client.get_world_size() == 1
    assert control.get_server_info()["lora_config"] == {"max_loras": 2, "max_lora_rank": 16}
    control.pause()
    assert served.stats()["paused"]
    control.load_lora_adapter("v1", str(tmp_path))
    client.reset_prefix_cache()
    control.resume()
    client.model = "v1"
    wanted = served.generate(PROMPTS, SamplingParams(**SETTINGS, seed=3, adapter="v1"))
    assert_same(client.generate(PROMPTS, **SETTINGS, **SEED), wanted)
    control.unload_lora_adapter("v1")
    assert served.adapters == {}


@pytest.mark.parametrize("top_k", [0, 5])
def test_the_async_rollout_loop_accepts_the_server(
    masking_url, served, tmp_path, monkeypatch, top_k
):
    monkeypatch.setattr("random.getrandbits", lambda _: 3)  # The loop's seed.
    settings = {"temperature": 0.7, "top_k": top_k}
    config = AsyncGRPOConfig(
        str(tmp_path),
        use_cpu=True,
        vllm_server_base_url=masking_url,
        max_completion_length=6,
        **settings,
    )
    unused = ("rollout_buffer", "token_allowance", "heartbeat_value", "failed_event")
    loop = AsyncRolloutLoop(
        config, "tiny", [{}], [len], served.tokenizer, [EOS],
        model_version_value=SimpleNamespace(value=0),
        **dict.fromkeys((*unused, "exception_info_queue", "metrics_queue")),
    )  # fmt: skip

    async def one_turn():
        async with aiohttp.ClientSession() as loop.session:
            await loop._check_sampling_replay()
            return await loop.generate_one_turn(PROMPTS[0])

    turn = asyncio.run(one_turn())
    params = SamplingParams(
        **settings, seed=3, max_tokens=6, logprob_mode="filtered", return_mask=True
    )
    (wanted,) = served.generate(PROMPTS[0], params)
    assert (turn.output_ids, turn.output_log_probs) == (wanted.token_ids, wanted.logprobs)
    if top_k:
        assert turn.output_sampling_mask == [each.tolist() for each in wanted.mask]
