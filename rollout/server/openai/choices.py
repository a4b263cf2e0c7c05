"""A sample, or its newest tokens, as a choice in an answer."""

from dataclasses import dataclass

from rollout import Delta, Rollout
from rollout.server.openai.bodies import Call, Chat
from rollout.server.text import Text
from rollout.server.wire import Json


@dataclass(frozen=True)
class Choices:
    call: Call
    text: Text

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
            choice["logprobs"] = (self._chat_logprobs if is_chat else self._logprobs)(tokens)
        if self.call.return_token_ids:
            choice |= {"token_ids": tokens.token_ids, "token_versions": tokens.versions}
        if ended is not None:
            choice |= {"stop_reason": ended.stop_reason, "seed": ended.seed}
        return choice

    def _logprobs(self, tokens: Rollout | Delta) -> Json:
        # Tokens may have one text. The likeliest of them is written last, and so is kept.
        tops = [dict(row) | dict(reversed(row)) for row in self._tops(tokens)]
        return {
            "tokens": list(map(self.text.of_token, tokens.token_ids)),
            "token_logprobs": tokens.logprobs,
            "top_logprobs": tops,
        }

    def _chat_logprobs(self, tokens: Rollout | Delta) -> Json:
        rows = zip(tokens.token_ids, tokens.logprobs, self._tops(tokens), strict=True)
        content = [
            _entry(self.text.of_token(token), logprob) | {"top_logprobs": [_entry(*e) for e in top]}
            for token, logprob, top in rows
        ]
        return {"content": content}

    def _tops(self, tokens: Rollout | Delta) -> list[list[tuple[str, float]]]:
        if isinstance(tokens, Delta) or tokens.top_ids is None or tokens.top_logprobs is None:
            return [[] for _ in tokens.token_ids]
        rows = zip(tokens.top_ids.tolist(), tokens.top_logprobs.tolist(), strict=True)
        return [list(zip(map(self.text.of_token, ids), row, strict=True)) for ids, row in rows]


def _entry(token: str, logprob: float) -> Json:
    is_whole = "\N{REPLACEMENT CHARACTER}" not in token  # The text cannot tell a part's bytes.
    return {"token": token, "logprob": logprob, "bytes": list(token.encode()) if is_whole else None}
