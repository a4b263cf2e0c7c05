"""A sample, or its newest tokens, as a choice in an answer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rollout import Delta, Rollout
from rollout.sampling.detokenizer import Detokenizer
from rollout.server.openai.bodies import Call, Chat
from rollout.server.text import token_texts
from rollout.server.wire import Json


@dataclass(frozen=True)
class Choices:
    """Those of one sample, in order."""

    call: Call
    detokenizer: Detokenizer

    def of(self, index: int, tokens: Rollout | Delta, text: str, ended: Rollout | None) -> Json:
        choice: Json = {"index": index, "finish_reason": tokens.finish_reason, "logprobs": None}
        is_chat = isinstance(self.call, Chat)
        if not is_chat:
            choice["text"] = text
        elif self.call.stream:
            choice["delta"] = {"content": text}
        else:
            choice["message"] = {"role": "assistant", "content": text}
        if self.call.alternatives() is not None:
            choice["logprobs"] = (_chat_logprobs if is_chat else _logprobs)(self._entries(tokens))
        if self.call.return_token_ids:
            choice |= {"token_ids": tokens.token_ids, "token_versions": tokens.versions}
        if ended is not None:
            choice |= {"stop_reason": ended.stop_reason, "seed": ended.seed}
        return choice

    def _entries(self, tokens: Rollout | Delta) -> list[list[Json]]:
        """For each position: the token that was drawn, and then the likeliest."""
        ids, nothing = tokens.token_ids, list[list[Any]]([] for _ in tokens.token_ids)
        top_ids, top_logprobs = nothing, nothing
        if isinstance(tokens, Rollout) and tokens.top_ids is not None:
            top_ids, top_logprobs = (
                tokens.top_ids.tolist(),
                np.asarray(tokens.top_logprobs).tolist(),
            )
        texts = token_texts(self.detokenizer, ids, top_ids, final=bool(tokens.finish_reason))
        return [
            [
                self._entry(ids[at], own, tokens.logprobs[at]),
                *map(self._entry, top_ids[at], others, top_logprobs[at]),
            ]
            for at, (own, others) in enumerate(texts)
        ]

    def _entry(self, token: int, text: str, logprob: float) -> Json:
        return {"token": text, "logprob": logprob, "bytes": [*self.detokenizer.token_bytes(token)]}


def _logprobs(entries: list[list[Json]]) -> Json:
    tops = [[(each["token"], each["logprob"]) for each in top] for _, *top in entries]
    return {
        "tokens": [drawn["token"] for drawn, *_ in entries],
        "token_logprobs": [drawn["logprob"] for drawn, *_ in entries],
        # Tokens may have one text. The likeliest of them is written last, and so is kept.
        "top_logprobs": [dict(row) | dict(reversed(row)) for row in tops],
    }


def _chat_logprobs(entries: list[list[Json]]) -> Json:
    return {"content": [drawn | {"top_logprobs": top} for drawn, *top in entries]}
