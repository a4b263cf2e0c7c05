"""`/tokenize` and `/detokenize`, with the fields of both SGLang and vLLM."""

import asyncio
from typing import Annotated, Literal

from fastapi import APIRouter, Response
from pydantic import Field

from rollout import RequestError
from rollout.chat.template import ChatOptions
from rollout.server.core import ServerCore
from rollout.server.wire import Body, Http, Ids, Json, Objects, Off, answer

_MOST_TEXTS = 4096


class Tokenize(Body):
    model: str | None = None
    prompt: str | Annotated[list[str], Field(fail_fast=True, max_length=_MOST_TEXTS)] | None = None
    messages: Objects | None = None
    tools: Objects | None = None
    chat_template_kwargs: Json | None = None
    add_special_tokens: bool | None = None  # By default to a text, and never to a chat.
    add_generation_prompt: Literal[True] = True
    continue_final_message: Off = False
    return_token_strs: Off = False


class Detokenize(Body):
    model: str | None = None
    tokens: Ids | Annotated[list[Ids], Field(fail_fast=True, max_length=_MOST_TEXTS)]
    skip_special_tokens: bool | None = None


class Tokenizer:
    def __init__(self, core: ServerCore) -> None:
        self._text, self._adapters = core.text, core.adapters
        self._length = core.engine.max_model_len
        self.routes = APIRouter()
        self.routes.post("/tokenize")(self._tokenize)
        self.routes.post("/detokenize")(self._detokenize)

    async def _tokenize(self, http: Http) -> Response:
        body = await Tokenize.read(http)
        self._adapters.of_model(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("give either prompt or messages")
        if body.messages is not None and body.add_special_tokens:
            raise RequestError("add_special_tokens is not supported with messages")
        tokens = await asyncio.to_thread(self._ids, body)
        counts = list(map(len, tokens))
        if isinstance(body.prompt, list):
            return answer({"tokens": tokens, "count": counts, "max_model_len": self._length})
        return answer({"tokens": tokens[0], "count": counts[0], "max_model_len": self._length})

    def _ids(self, body: Tokenize) -> list[list[int]]:
        chat = ChatOptions.checked(body.tools, body.chat_template_kwargs)
        if body.prompt is None:
            return [self._text.ids(body.messages, "messages", chat)]
        if any(chat):
            raise RequestError("tools and chat_template_kwargs need messages")
        is_plain = body.add_special_tokens is False
        return [
            (self._text.plain_ids if is_plain or not text else self._text.ids)(text, "prompt")
            for text in ([body.prompt] if isinstance(body.prompt, str) else body.prompt)
        ]

    async def _detokenize(self, http: Http) -> Response:
        body = await Detokenize.read(http)
        self._adapters.of_model(body.model)
        return answer(await asyncio.to_thread(self._texts, body))

    def _texts(self, body: Detokenize) -> Json:
        """SGLang reads `text`, by default without special tokens, and vLLM `prompt`, with them."""
        batch = [each for each in body.tokens if isinstance(each, list)]
        single = [each for each in body.tokens if isinstance(each, int)]
        found = {}
        for name, by_default in (("text", True), ("prompt", False)):
            skips = by_default if body.skip_special_tokens is None else body.skip_special_tokens
            texts = [
                self._text.decoded(ids, "tokens", special_tokens=not skips)
                for ids in batch or [single]
            ]
            found[name] = texts if batch else texts[0]
        return found
