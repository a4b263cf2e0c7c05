"""`/inference/v1/generate`, which takes ids and gives ids."""

import asyncio
import base64
import io
import time
import uuid
from dataclasses import replace

import numpy as np
from fastapi import APIRouter, Response

from rollout import Rollout, SamplingParams
from rollout.server import reports
from rollout.server.core import ServerCore
from rollout.server.samples import Prompt, check_size, result
from rollout.server.vllm.bodies import Generate, Sampling
from rollout.server.wire import Http, Json, answer


class VllmGeneration:
    def __init__(self, core: ServerCore) -> None:
        self._samples, self._adapters, self._settings = core.samples, core.adapters, core.settings
        self._text, self._label = core.text, core.updates.label
        self.routes = APIRouter()
        self.routes.post("/inference/v1/generate")(self._generate)

    async def _generate(self, http: Http) -> Response:
        body = await Generate.read(http)
        sampling, prompt = body.sampling_params, await asyncio.to_thread(self._prompt, body)
        whole: Json = {
            "request_id": prompt.name,
            "model": prompt.params.adapter or self._settings.served_model_name,
            "created": int(time.time()),
            "prompt_logprobs": None,
        }
        if body.return_token_ids:
            whole["prompt_token_ids"] = prompt.ids
        if (most := sampling.prompt_logprobs) is not None:
            scoring = replace(prompt.params, top_logprobs=most)
            (score,) = await self._samples.score([prompt.ids], 0, scoring, tempered=False)
            whole["prompt_logprobs"] = await asyncio.to_thread(
                reports.prompt_logprobs, prompt.ids, score, most
            )
        requests = [] if sampling.max_tokens == 0 else await self._samples.start(http, [prompt])
        rollouts = [await result(each) for each in requests]
        choices = await asyncio.to_thread(lambda: [self._choice(sampling, r) for r in rollouts])
        usage = reports.usage([prompt.ids], rollouts, sampling.n)
        return answer(whole | {"choices": choices, "usage": usage})

    def _prompt(self, body: Generate) -> Prompt:
        sampling, settings = body.sampling_params, self._settings
        check_size(sampling.n, sampling.n * sampling.listed())
        params = SamplingParams(
            **sampling.settings(),
            top_logprobs=sampling.logprobs or 0,
            logprob_mode=self._samples.logprob_mode,
            return_experts=settings.enable_return_routed_experts,
            adapter=self._adapters.of_model(body.model),
        )
        if settings.return_sampling_mask and self._samples.is_filtered(params):
            params = replace(params, return_mask=True)
        name = body.request_id or uuid.uuid4().hex
        return Prompt(self._text.ids(body.token_ids, "token_ids"), params, name, body.priority)

    def _choice(self, sampling: Sampling, rollout: Rollout) -> Json:
        choice: Json = {
            "index": rollout.sample_index,
            "token_ids": rollout.token_ids,
            "finish_reason": rollout.finish_reason,
            "stop_reason": rollout.stop_reason,
            "seed": rollout.seed,
            "weight_versions": reports.version_spans(rollout.versions, self._label),
            **dict.fromkeys(("logprobs", "sampling_mask", "routed_experts")),
        }
        if (most := sampling.logprobs) is not None:
            positions = reports.ranked(rollout.token_ids, rollout, most)
            choice["logprobs"] = {"content": list(map(_content, positions))}
        if rollout.mask is not None:
            choice["sampling_mask"] = [each.tolist() for each in rollout.mask]
        if rollout.experts is not None and rollout.token_ids:
            with io.BytesIO() as file:
                experts = rollout.experts[sampling.routed_experts_prompt_start :]
                np.save(file, experts, allow_pickle=False)
                choice["routed_experts"] = base64.b64encode(file.getvalue())
        return choice


def _content(position: dict[int, Json]) -> Json:
    """Clients of vLLM before 0.32 read `token`, and later ones `token_id`."""
    entries = [
        {"token": f"token_id:{token}", "token_id": token, **fields}
        for token, fields in position.items()
    ]
    return entries[0] | {"top_logprobs": entries}
