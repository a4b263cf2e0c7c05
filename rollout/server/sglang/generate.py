"""`/generate`, which samples and scores, and `/abort_request`."""

import asyncio
import base64
import uuid
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from fastapi import APIRouter, Response
from numpy.typing import ArrayLike, NDArray

from rollout import Delta, Request, RequestError, Rollout, Score
from rollout.server.core import ServerCore
from rollout.server.samples import Prompt, news, result
from rollout.server.sglang.bodies import Abort, Generate, is_batch
from rollout.server.text import Text, token_texts
from rollout.server.wire import Http, Json, answer, event_stream, read_json

_ONLY_SCORED = {"type": "length", "length": 0}


class SglangGeneration:
    def __init__(self, core: ServerCore) -> None:
        self._engine, self._samples, self._text = core.engine, core.samples, core.text
        self._label, self._adapters, self._settings = (
            core.updates.label,
            core.adapters,
            core.settings,
        )
        self.routes = APIRouter()
        self.routes.post("/generate")(self._generate)
        self.routes.post("/abort_request")(self._abort)

    async def _generate(self, http: Http) -> Response:
        given = await read_json(http)
        bodies = await asyncio.to_thread(Generate.batch, given)
        prompts = await asyncio.to_thread(lambda: [self._prompt(each) for each in bodies])
        scored = await asyncio.gather(*map(self._scored, bodies, prompts))
        replies = [each.copy() for each in scored for _ in range(each.body.sampling_params.n)]
        is_list = is_batch(given) or len(replies) > 1
        drawing = [each for each, first in zip(prompts, scored, strict=True) if first.draws]
        requests = await self._samples.start(http, drawing) if drawing else []
        if bodies[0].stream:
            return event_stream(_events(replies, requests, is_list))
        rollouts = iter([await result(each) for each in requests])
        wholes = await asyncio.to_thread(
            lambda: [
                r.whole(next(rollouts)) if r.draws else r.so_far(_ONLY_SCORED) for r in replies
            ]
        )
        return answer(wholes if is_list else wholes[0])

    def _prompt(self, body: Generate) -> Prompt:
        if (body.input_ids is None) == (body.text is None):
            raise RequestError("give either input_ids or text")
        adapter = body.lora_path or self._adapters.of_model(body.model)
        # The published router drops the fields that ask for masks and experts, so flags do too.
        params = body.params(
            adapter=adapter,
            logprob_mode=self._samples.logprob_mode,
            return_experts=body.return_routed_experts
            or self._settings.enable_return_routed_experts,
        )
        if (body.wants_mask or self._settings.return_sampling_mask) and self._samples.is_filtered(
            params
        ):
            params = replace(params, logprob_mode="filtered", return_mask=True)
        elif body.return_sampling_mask:
            raise RequestError("return_sampling_mask needs top_k, top_p, min_p or a grammar")
        name = "input_ids" if body.text is None else "text"
        ids = self._text.ids(getattr(body, name), name)
        if body.return_logprob and (start := body.logprob_start_len) >= len(ids):
            raise RequestError(f"logprob_start_len={start} is past the prompt's {len(ids)} tokens")
        return Prompt(ids, params, body.rid or uuid.uuid4().hex, -body.priority)

    async def _scored(self, body: Generate, prompt: Prompt) -> "_Reply":
        """The answer before any token is drawn."""
        reply = _Reply(body, self._text, self._label, prompt.ids, prompt.name, self._engine.version)
        if body.return_logprob and body.logprob_start_len >= 0:
            start, tempered = body.logprob_start_len, not self._settings.raw_input_logprobs
            (score,) = await self._samples.score(
                [prompt.ids], start, prompt.params, tempered=tempered
            )
            await asyncio.to_thread(reply.add_score, score)
        return reply

    async def _abort(self, http: Http) -> Response:
        body = await Abort.read(http)
        if body.abort_all:
            await asyncio.to_thread(self._engine.abort)
        elif body.rid:
            self._samples.abort({body.rid})
        else:
            raise RequestError("give a rid, or set abort_all")
        return answer({"success": True, "message": "aborted"})


@dataclass
class _Reply:
    """One sample's answer, which grows. Each event of a stream repeats all that came before."""

    body: Generate
    text: Text
    label: Callable[[int], str]
    prompt: list[int]
    rid: str
    idle_version: int  # Stands in where there is no token.
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    extras: Json = field(default_factory=dict)

    @property
    def draws(self) -> bool:
        return self.body.sampling_params.max_new_tokens != 0

    def copy(self) -> "_Reply":
        return replace(self, ids=[], logprobs=[], versions=[], extras=dict(self.extras))

    def add_score(self, score: Score) -> None:
        """The first token of the range has an entry but no logprob."""
        start, self.idle_version = self.body.logprob_start_len, score.version
        before, ids = self.prompt[:start], self.prompt[start:]
        self.extras["input_token_logprobs"] = self._entries(before, ids, [None, *score.logprobs])
        tables = self._tables(self.prompt[: start + 1], ids[1:], score)
        self.extras |= {f"input_{name}": [None, *rows] for name, rows in tables}

    def add(self, delta: Delta) -> None:
        self.ids += delta.token_ids
        self.logprobs += delta.logprobs
        self.versions += delta.versions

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
            experts = rollout.experts[self.body.routed_experts_start_len :]
            self.extras["routed_experts"] = _int32_base64(experts)
        if rollout.mask is not None:
            self.extras |= self._masks(list(rollout.mask))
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
            "weight_version": self.label(self.versions[-1] if self.versions else self.idle_version),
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

    def _masks(self, kept: list[NDArray[np.int32]]) -> Json:
        fields: Json = {}
        if self.body.return_sampling_mask:
            fields["output_token_sampling_mask"] = [each.tolist() for each in kept]
            fields["output_token_sampling_mask_length"] = len(kept)
            fields["output_token_sampling_logprobs"] = self.logprobs
        elif kept:  # slime's form, which it cannot read if it is empty.
            fields["top_p_token_ids"] = _int32_base64(np.concatenate(kept))
            fields["top_p_token_offsets"] = _int32_base64(np.cumsum([0, *map(len, kept)]))
        return fields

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


async def _events(
    replies: list[_Reply], requests: list[Request], is_list: bool
) -> AsyncIterator[Json]:
    """`requests` belong to the replies that draw. In a list, each event says whose it is."""

    def placed(index: int, event: Json) -> Json:
        return event | {"index": index} if is_list else event

    drawing = [index for index, each in enumerate(replies) if each.draws]
    for index, reply in enumerate(replies):
        if not reply.draws:
            yield placed(index, reply.so_far(_ONLY_SCORED))
    async for deltas in news(requests):
        for nth, delta in deltas:
            replies[drawing[nth]].add(delta)
        for nth, last in dict(deltas).items():
            reply = replies[drawing[nth]]
            is_over = last.finish_reason is not None
            event = reply.whole(await result(requests[nth])) if is_over else reply.so_far(None)
            yield placed(drawing[nth], event)


def _int32_base64(values: ArrayLike) -> bytes:
    return base64.b64encode(np.asarray(values, "<i4").tobytes())
