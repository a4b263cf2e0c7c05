"""A sample, or its newest tokens, as a choice in an answer."""

import math
from dataclasses import dataclass

from rollout import Delta, Rollout, Score
from rollout.sampling.detokenizer import Detokenizer
from rollout.server.openai.bodies import Call, Chat
from rollout.server.reports import Alternatives, likeliest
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
            ids, is_last = tokens.token_ids, bool(tokens.finish_reason)
            tops = likeliest(tokens) if isinstance(tokens, Rollout) else [[] for _ in ids]
            entries = self._entries(ids, tokens.logprobs, tops, final=is_last)
            choice["logprobs"] = (_chat_logprobs if is_chat else _logprobs)(entries)
        if self.call.return_token_ids:
            choice |= {"token_ids": tokens.token_ids, "token_versions": tokens.versions}
        if ended is not None:
            choice |= {"stop_reason": ended.stop_reason, "seed": ended.seed}
        return choice

    def echoed(self, prompt: list[int], score: Score) -> Json:
        """The logprobs that come before a completion's own. The first token has none."""
        (first,) = self._entries([prompt[0]], [math.nan], [[]], final=False)
        most = self.call.alternatives()
        tops = [each[:most] for each in likeliest(score)]
        logprobs = _logprobs([first, *self._entries(prompt[1:], score.logprobs, tops, final=False)])
        logprobs["top_logprobs"][0] = None
        return logprobs

    def _entries(
        self, ids: list[int], logprobs: list[float], tops: list[Alternatives], *, final: bool
    ) -> list[list[Json]]:
        """For each position: its own token, and then the likeliest."""
        top_ids = [[token for token, _ in top] for top in tops]
        texts = token_texts(self.detokenizer, ids, top_ids, final=final)
        return [
            [
                self._entry(ids[at], own, logprobs[at]),
                *map(self._entry, top_ids[at], others, [logprob for _, logprob in tops[at]]),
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
