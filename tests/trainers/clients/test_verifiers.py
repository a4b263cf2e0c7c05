"""verifiers' training client, which renders a chat itself and sends ids."""

import asyncio

import numpy as np
from renderers.configs import DefaultRendererConfig
from verifiers.v1.clients.train import TrainClient
from verifiers.v1.configs.client import TrainClientConfig
from verifiers.v1.dialects import ChatDialect
from verifiers.v1.types import SamplingConfig

from rollout import SamplingParams

CHAT = [{"role": "user", "content": "Hi"}]
SETTINGS = {"temperature": 0.7, "max_tokens": 8, "seed": 4}
PRIME_RL = {"top_k": -1, "min_p": 0.0, "return_token_ids": True, "cache_salt": "3"}


def respond(url, folder, **settings):
    async def call():
        config = TrainClientConfig(
            base_url=f"{url}/v1",
            api_key_var="ROLLOUT_API_KEY",
            renderer=DefaultRendererConfig(),
            renderer_model_name=folder,
        )
        client, sampling = TrainClient(config), SamplingConfig(**settings, extra_body=PRIME_RL)
        try:
            body = {"model": "tiny", "messages": CHAT}
            return await client.get_response(ChatDialect(), body, sampling)
        finally:
            await client.close()

    return asyncio.run(call())


def test_a_turn_has_the_engines_ids_and_logprobs(url, folder, served):
    response = respond(url, folder, **SETTINGS)
    (wanted,) = served.generate(CHAT, SamplingParams(**SETTINGS))
    tokens = response.tokens
    assert (tokens.prompt_ids, tokens.completion_ids) == (wanted.prompt_ids, wanted.token_ids)
    assert tokens.completion_logprobs == wanted.logprobs
    assert response.finish_reason == wanted.finish_reason
    assert response.usage.completion_tokens == len(wanted.token_ids)


def test_a_filtered_turn_has_its_mask(masking_url, folder, served):
    tokens = respond(masking_url, folder, **SETTINGS, top_p=0.9).tokens
    params = SamplingParams(**SETTINGS, top_p=0.9, logprob_mode="filtered", return_mask=True)
    (wanted,) = served.generate(CHAT, params)
    assert tokens.completion_logprobs == wanted.logprobs
    assert np.array_equal(tokens.sampling_mask.ids, np.concatenate(list(wanted.mask)))
