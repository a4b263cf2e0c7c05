"""`/v1/completions` and `/v1/chat/completions`."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace

from fastapi import APIRouter, Response

from rollout import Delta, Request, Rollout, Score
from rollout.server import reports
from rollout.server.core import ServerCore
from rollout.server.openai.bodies import Call, Chat, Completion
from rollout.server.openai.choices import Choices
from rollout.server.openai.messages import Message, Parsing
from rollout.server.samples import Prompt, check_size, news, result
from rollout.server.text import Holdback, Text
from rollout.server.wire import Http, Json, answer, event_stream

_NO_TOKENS = Delta(
    sample_index=0, token_ids=[], logprobs=[], versions=[], text="", finish_reason="length"
)


class OpenAI:
    def __init__(self, core: ServerCore) -> None:
        self._samples, self._adapters, self._label = core.samples, core.adapters, core.updates.label
        self._model, self._fingerprint = core.settings.served_model_name, core.engine.fingerprint
        self._text, self._tokenizer = core.text, core.engine.tokenizer
        self._parses_reasoning = core.settings.parse_reasoning
        self.routes = APIRouter(prefix="/v1")
        self.routes.post("/completions")(self._completions)
        self.routes.post("/chat/completions")(self._chat)

    async def _completions(self, http: Http) -> Response:
        return await self._answer(http, await Completion.read(http), "cmpl", "text_completion")

    async def _chat(self, http: Http) -> Response:
        call = await Chat.read(http)
        return await self._answer(
            http, call, "chatcmpl", "chat.completion" + ".chunk" * call.stream
        )

    async def _answer(self, http: Http, call: Call, prefix: str, kind: str) -> Response:
        named = self._adapters.of_model(call.model)
        adapter, name = call.lora_path or named, f"{prefix}-{uuid.uuid4().hex}"
        count = len(given := call.prompts()) * call.n
        check_size(count, count * call.listed())
        params = await asyncio.to_thread(
            call.params, adapter=adapter, logprob_mode=self._samples.logprob_mode
        )
        prompts = await asyncio.to_thread(
            lambda: [self._text.ids(each, "the prompt", call.chat_options()) for each in given]
        )
        messages = []
        if isinstance(call, Chat) and (call.takes_calls or self._parses_reasoning):
            parsing = Parsing.of(call, self._text, self._tokenizer)
            messages = await asyncio.to_thread(
                lambda: [Message(parsing, prompts[0], params.stop) for _ in range(call.n)]
            )
        scores, requests = [], []
        if (most := call.prompt_alternatives()) is not None:
            scoring = replace(params, top_logprobs=most)
            scores = await self._samples.score(prompts, 0, scoring, tempered=False)
        if call.max_tokens != 0:
            drawing = [
                Prompt(ids, params, call.request_id or name, call.priority) for ids in prompts
            ]
            requests = await self._samples.start(http, drawing)
        head = {
            "id": name,
            "object": kind,
            "created": int(time.time()),
            "model": adapter or self._model,
            "system_fingerprint": self._fingerprint,
        }
        reply = _Reply(call, self._text, self._label, head, prompts, scores, messages)
        if call.stream:
            return event_stream(reply.events(requests, [Holdback(params.stop) for _ in requests]))
        return answer(await asyncio.to_thread(reply.whole, [await result(r) for r in requests]))


@dataclass(frozen=True)
class _Reply:
    call: Call
    text: Text
    label: Callable[[int], str]
    head: Json
    prompts: list[list[int]]
    scores: list[Score]  # Of each prompt, if the call asks for them.
    messages: list[Message]  # Of each sample, if replies are parsed.

    def whole(self, rollouts: list[Rollout]) -> Json:
        """There are no rollouts if the call only scores."""
        choices = []
        for index in range(len(self.prompts) * self.call.n):
            ended = rollouts[index] if rollouts else None
            text = self.text.before_stop(ended) if ended else ""
            choices.append(
                self._choice(self._choices(index), index, ended or _NO_TOKENS, text, ended)
            )
            if isinstance(self.call, Completion) and self.call.echo:
                self._echo(choices[-1], index // self.call.n)
        usage = reports.usage(self.prompts, rollouts, self.call.n)
        return self._with_prompts(choices) | {"usage": usage}

    async def events(self, requests: list[Request], texts: list[Holdback]) -> AsyncIterator[Json]:
        choices, begun = [self._choices(index) for index in range(len(requests))], set[int]()
        async for deltas in news(requests):
            for index, delta in deltas:
                if delta.finish_reason is None:
                    ended, piece = None, texts[index].release(delta.text or "")
                else:
                    ended = await result(requests[index])
                    piece = self.text.before_stop(ended)[texts[index].released :]
                choice = self._choice(choices[index], index, delta, piece, ended)
                if index in begun:
                    yield self.head | {"choices": [choice]}
                    continue
                begun.add(index)
                if "delta" in choice:
                    choice["delta"]["role"] = "assistant"
                yield self._with_prompts([choice])
        if self.call.stream_options.include_usage:
            usage = reports.usage(self.prompts, [await result(r) for r in requests], self.call.n)
            yield self.head | {"choices": [], "usage": usage}

    def _choices(self, index: int) -> Choices:
        return self._choices_after(self.prompts[index // self.call.n])

    def _choices_after(self, ids: list[int]) -> Choices:
        as_ids = self.call.return_tokens_as_token_ids
        return Choices(self.call, self.text.tokens_after(ids, as_ids=as_ids))

    def _choice(
        self,
        choices: Choices,
        index: int,
        tokens: Rollout | Delta,
        text: str,
        ended: Rollout | None,
    ) -> Json:
        choice = choices.of(index, tokens, text, ended)
        if self.messages:
            message = self.messages[index]
            choice["delta" if self.call.stream else "message"] |= message.add(
                tokens.token_ids, ended
            )
            if message.calls and choice["finish_reason"] == "stop":
                choice["finish_reason"] = "tool_calls"
        if ended is not None and self.call.return_weight_versions:
            choice["weight_versions"] = reports.version_spans(ended.versions, self.label)
        return choice

    def _echo(self, choice: Json, nth: int) -> None:
        """Puts the prompt before the completion."""
        given, ids = self.call.prompts()[nth], self.prompts[nth]
        if not isinstance(given, str):
            given = self.text.after([], special_tokens=False).add(ids)
        choice["text"] = given + choice["text"]
        if (own := choice["logprobs"]) is not None:
            before = self._choices_after([]).echoed(ids, self.scores[nth])
            choice["logprobs"] = {name: before[name] + own[name] for name in own}

    def _with_prompts(self, choices: list[Json]) -> Json:
        """A chat has one prompt, whose fields stand beside the choices rather than in each."""
        whole = self.head | {"choices": choices}
        for choice in choices:
            holder = whole if isinstance(self.call, Chat) else choice
            nth = choice["index"] // self.call.n
            if self.call.return_token_ids:
                holder["prompt_token_ids"] = self.prompts[nth]
            if (most := self.call.prompt_logprobs) is not None:
                found = reports.prompt_logprobs(self.prompts[nth], self.scores[nth], most)
                holder["prompt_logprobs"] = found
        return whole
