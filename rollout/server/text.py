"""Text, as both dialects want it. Unlike the ids, it ends before what stopped the sample."""

from collections.abc import Sequence

from rollout import Engine, Rollout
from rollout.prompts import Vocabulary


class Text:
    def __init__(self, engine: Engine) -> None:
        self._vocabulary = Vocabulary(engine.vocab_size, engine.tokenizer)

    def ids(self, prompt: object, name: str) -> list[int]:
        """What the engine would make of this prompt."""
        ids: list[int] = self._vocabulary.prompt_ids(prompt, name).tolist()
        return ids

    def of_token(self, token: int) -> str:
        if self._vocabulary.tokenizer is None:
            return f"token_id:{token}"
        return self._vocabulary.text_with_special_tokens([token])

    def of_ids(self, ids: list[int], *, special_tokens: bool) -> str:
        if special_tokens and self._vocabulary.tokenizer is not None:
            return self._vocabulary.text_with_special_tokens(ids)
        return self._vocabulary.text(ids) or ""

    def before_stop(self, rollout: Rollout, *, special_tokens: bool = False) -> str:
        ids, stop = rollout.token_ids, rollout.stop_reason
        text = self.of_ids(
            ids[:-1] if isinstance(stop, int) else ids, special_tokens=special_tokens
        )
        if not isinstance(stop, str):
            return text
        # The string ends in the last token. One with a special token in it may not be in the text.
        earliest = len(text) - len(self.of_token(ids[-1])) - len(stop)
        start = text.find(stop, max(earliest, 0))
        return text if start < 0 else text[:start]


class Holdback:
    """Keeps back the end of a streamed text while it may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._reach = max(map(len, stops), default=1) - 1
        self._held = ""
        self.released = 0

    def release(self, piece: str) -> str:
        text = self._held + piece
        count = max(len(text) - self._reach, 0)
        self._held, self.released = text[count:], self.released + count
        return text[:count]
