"""`/v1/completions`, `/v1/chat/completions` and `/v1/models`."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass

from fastapi import APIRouter, HTTPException, Response

from rollout import Engine, Request, RequestError, Rollout
from rollout.server.openai.bodies import Call, Chat, Completion
from rollout.server.openai.choices import Choices
from rollout.server.samples import Samples, news, result
from rollout.server.text import Holdback, Text
from rollout.server.wire import Http, Json, answer, event_stream

_MOST_SAMPLES = 4096


class OpenAI:
    def __init__(self, engine: Engine, samples: Samples, model: str) -> None:
        self._engine, self._samples, self._model, self._text = engine, samples, model, Text(engine)
        self._fingerprint, self._started = engine.fingerprint, int(time.time())
        self.routes = APIRouter(prefix="/v1")
        self.routes.get("/models")(self._models)
        self.routes.post("/completions")(self._completions)
        self.routes.post("/chat/completions")(self._chat)

    async def _models(self) -> Response:
        model = {
            "id": self._model,
            "object": "model",
            "created": self._started,
            "owned_by": "rollout-engine",
            "max_model_len": self._engine.max_model_len,
        }
        return answer({"object": "list", "data": [model]})

    async def _completions(self, http: Http) -> Response:
        return await self._answer(http, await Completion.read(http), "cmpl", "text_completion")

    async def _chat(self, http: Http) -> Response:
        call = await Chat.read(http)
        return await self._answer(
            http, call, "chatcmpl", "chat.completion" + ".chunk" * call.stream
        )

    async def _answer(self, http: Http, call: Call, prefix: str, kind: str) -> Response:
        if call.model not in (None, self._model):
            raise HTTPException(404, f"the model here is {self._model!r}, not {call.model!r}")
        params, name = await asyncio.to_thread(call.params), f"{prefix}-{uuid.uuid4().hex}"
        if (count := len(given := call.prompts()) * call.n) > _MOST_SAMPLES:
            raise RequestError(f"n and the prompts make {count} samples, over {_MOST_SAMPLES}")
        prompts = await asyncio.to_thread(
            lambda: [self._text.ids(each, "the prompt", call.chat_options()) for each in given]
        )
        requests = await self._samples.start(http, name, prompts, params)
        head = {
            "id": name,
            "object": kind,
            "created": int(time.time()),
            "model": self._model,
            "system_fingerprint": self._fingerprint,
        }
        reply = _Reply(call, self._text, head, prompts)
        if call.stream:
            return event_stream(reply.events(requests, [Holdback(params.stop) for _ in requests]))
        return answer(await asyncio.to_thread(reply.whole, [await result(r) for r in requests]))


@dataclass(frozen=True)
class _Reply:
    call: Call
    text: Text
    head: Json
    prompts: list[list[int]]

    def whole(self, rollouts: list[Rollout]) -> Json:
        choices = [
            self._choices(index).of(index, each, self.text.before_stop(each), each)
            for index, each in enumerate(rollouts)
        ]
        return self._with_prompts(choices) | {"usage": self._usage(rollouts)}

    async def events(self, requests: list[Request], texts: list[Holdback]) -> AsyncIterator[Json]:
        choices, begun = [self._choices(index) for index in range(len(requests))], set[int]()
        async for deltas in news(requests):
            for index, delta in deltas:
                if delta.finish_reason is None:
                    ended, piece = None, texts[index].release(delta.text or "")
                else:
                    ended = await result(requests[index])
                    piece = self.text.before_stop(ended)[texts[index].released :]
                choice = choices[index].of(index, delta, piece, ended)
                if index in begun:
                    yield self.head | {"choices": [choice]}
                    continue
                begun.add(index)
                if "delta" in choice:
                    choice["delta"]["role"] = "assistant"
                yield self._with_prompts([choice])
        if self.call.stream_options.include_usage:
            usage = self._usage([await result(each) for each in requests])
            yield self.head | {"choices": [], "usage": usage}

    def _choices(self, index: int) -> Choices:
        return Choices(self.call, self.text.tokens_after(self.prompts[index // self.call.n]))

    def _with_prompts(self, choices: list[Json]) -> Json:
        """A chat has one prompt, whose ids stand beside the choices rather than in each."""
        whole = self.head | {"choices": choices}
        if self.call.return_token_ids:
            for choice in choices:
                holder = whole if isinstance(self.call, Chat) else choice
                holder["prompt_token_ids"] = self.prompts[choice["index"] // self.call.n]
        return whole

    def _usage(self, rollouts: list[Rollout]) -> Json:
        read, drawn = sum(map(len, self.prompts)), sum(len(each.token_ids) for each in rollouts)
        cached = sum(each.cached_tokens for each in rollouts[:: self.call.n])
        return {
            "prompt_tokens": read,
            "completion_tokens": drawn,
            "total_tokens": read + drawn,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
