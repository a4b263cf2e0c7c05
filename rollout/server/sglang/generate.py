"""`/generate`, which samples and scores, and `/abort_request`."""

import asyncio
import base64
import uuid
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Response

from rollout import Engine, Request, RequestError, Rollout, SamplingParams, Score
from rollout.server.samples import Samples, news, result
from rollout.server.sglang.bodies import Abort, Generate
from rollout.server.text import Text, token_texts
from rollout.server.wire import Http, Json, answer, event_stream

_MOST_SCORING = 64  # Each holds a thread while it runs.


class Generation:
    def __init__(self, engine: Engine, samples: Samples) -> None:
        self._engine, self._samples, self._text = engine, samples, Text(engine)
        self._scorers = ThreadPoolExecutor(_MOST_SCORING, "rollout-scorer")
        self.routes = APIRouter()
        self.routes.post("/generate")(self._generate)
        self.routes.post("/abort_request")(self._abort)

    def close(self) -> None:
        self._scorers.shutdown(wait=False, cancel_futures=True)

    async def _generate(self, http: Http) -> Response:
        body = await Generate.read(http)
        if (body.input_ids is None) == (body.text is None):
            raise RequestError("give either input_ids or text")
        params, name = (
            await asyncio.to_thread(body.params),
            "input_ids" if body.text is None else "text",
        )
        prompt = await asyncio.to_thread(self._text.ids, getattr(body, name), name)
        reply = _Reply(body, self._text, prompt, body.rid or uuid.uuid4().hex, self._engine.version)
        if body.return_logprob and body.logprob_start_len >= 0:
            scoring = self._scorers.submit(self._score, prompt, body.logprob_start_len, params)
            reply.add_score(await asyncio.wrap_future(scoring))
        if body.sampling_params.max_new_tokens == 0:
            whole = reply.so_far({"type": "length", "length": 0})
            return event_stream(_only(whole)) if body.stream else answer(whole)
        (request,) = await self._samples.start(http, reply.rid, [prompt], params)
        if body.stream:
            return event_stream(reply.events(request))
        return answer(await asyncio.to_thread(reply.whole, await result(request)))

    def _score(self, prompt: list[int], start: int, params: SamplingParams) -> Score:
        if start >= len(prompt):
            raise RequestError(
                f"logprob_start_len={start} is past the prompt's {len(prompt)} tokens"
            )
        return self._engine.logprob(
            [prompt[: start + 1]],
            [prompt[start + 1 :]],
            temperature=params.temperature,
            top_logprobs=params.top_logprobs,
            logprob_token_ids=params.logprob_token_ids,
        )[0]

    async def _abort(self, http: Http) -> Response:
        body = await Abort.read(http)
        if body.abort_all:
            await asyncio.to_thread(self._engine.abort)
        elif body.rid:
            self._samples.abort(body.rid)
        else:
            raise RequestError("give a rid, or set abort_all")
        return answer({"success": True, "message": "aborted"})


@dataclass
class _Reply:
    """One call's answer, which grows. Each event of a stream repeats all that came before."""

    body: Generate
    text: Text
    prompt: list[int]
    rid: str
    idle_version: int  # Stands in where there is no token.
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    extras: Json = field(default_factory=dict)

    def add_score(self, score: Score) -> None:
        """The first token of the range has an entry but no logprob."""
        start, self.idle_version = self.body.logprob_start_len, score.version
        before, ids = self.prompt[:start], self.prompt[start:]
        self.extras["input_token_logprobs"] = self._entries(before, ids, [None, *score.logprobs])
        tables = self._tables(self.prompt[: start + 1], ids[1:], score)
        self.extras |= {f"input_{name}": [None, *rows] for name, rows in tables}

    async def events(self, request: Request) -> AsyncIterator[Json]:
        async for deltas in news([request]):
            for _, delta in deltas:
                self.ids += delta.token_ids
                self.logprobs += delta.logprobs
                self.versions += delta.versions
            if deltas[-1][1].finish_reason is None:
                yield self.so_far(None)
        yield self.whole(await result(request))

    def whole(self, rollout: Rollout) -> Json:
        self.ids, self.logprobs, self.versions = (
            rollout.token_ids,
            rollout.logprobs,
            rollout.versions,
        )
        self.extras |= {"cached_tokens": rollout.cached_tokens, "sampling_seed": rollout.seed}
        tables = self._tables(self.prompt, self.ids, rollout)
        self.extras |= {f"output_{name}": rows for name, rows in tables}
        if rollout.experts is not None and self.ids:
            self.extras["routed_experts"] = base64.b64encode(
                rollout.experts.astype("<i4").tobytes()
            )
        details: dict[str, Json] = {
            "stop": {"matched": rollout.stop_reason},
            "length": {"length": len(self.ids)},
            "abort": {"message": "Aborted"},
        }
        whole = self.so_far({"type": rollout.finish_reason, **details[rollout.finish_reason]})
        if rollout.stop_reason is not None and not self.body.sampling_params.no_stop_trim:
            whole["text"] = self.text.before_stop(rollout, special_tokens=self._special_tokens)
        return whole

    def so_far(self, finish_reason: Json | None) -> Json:
        meta = {
            "id": self.rid,
            "finish_reason": finish_reason,
            "prompt_tokens": len(self.prompt),
            "completion_tokens": len(self.ids),
            "cached_tokens": 0,
            "weight_version": str(self.versions[-1] if self.versions else self.idle_version),
            "output_token_versions": self.versions,
        }
        if self.body.return_logprob:
            meta["input_token_logprobs"] = []
            meta["output_token_logprobs"] = self._entries(
                self.prompt, self.ids, self.logprobs, final=finish_reason is not None
            )
        detokenizer = self.text.after(self.prompt, special_tokens=self._special_tokens)
        text = detokenizer.add(self.ids, final=finish_reason is not None)
        return {"text": text, "output_ids": self.ids, "meta_info": meta | self.extras}

    @property
    def _special_tokens(self) -> bool:
        return not self.body.sampling_params.skip_special_tokens

    def _tables(
        self, before: list[int], ids: list[int], scored: Rollout | Score
    ) -> Iterable[tuple[str, list[Any]]]:
        """The (logprob, id, text) of other tokens than `ids`, position by position."""

        def table(logprobs: Any, others: list[list[int]]) -> list[Any]:
            texts: list[Any] = [[None] * len(row) for row in others]
            if self.body.return_text_in_logprobs:
                found = token_texts(self.text.tokens_after(before), ids, others, final=True)
                texts = [row for _, row in found]
            rows = zip(logprobs.tolist(), others, texts, strict=True)
            return [list(zip(*row, strict=True)) for row in rows]

        if scored.top_ids is not None:
            yield "top_logprobs", table(scored.top_logprobs, scored.top_ids.tolist())
        if scored.chosen_logprobs is not None:
            chosen = [self.body.token_ids_logprob] * len(ids)
            yield "token_ids_logprobs", table(scored.chosen_logprobs, chosen)

    def _entries(
        self, before: list[int], ids: list[int], logprobs: Iterable[Any], *, final: bool = True
    ) -> list[Any]:
        texts: list[Any] = [None] * len(ids)
        if self.body.return_text_in_logprobs:
            found = token_texts(self.text.tokens_after(before), ids, [], final=final)
            texts = [text for text, _ in found]
        return list(zip(logprobs, ids, texts, strict=True))


async def _only(event: Json) -> AsyncIterator[Json]:
    yield event
