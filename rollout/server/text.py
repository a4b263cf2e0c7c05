"""Text, as the dialects want it. Unlike the ids, it ends before what stopped the sample."""

from collections.abc import Sequence

from rollout import Engine, Rollout
from rollout.chat.template import ChatOptions
from rollout.prompts import Vocabulary
from rollout.sampling.detokenizer import Detokenizer
from rollout.sampling.stop import find_stop

_NO_OPTIONS = ChatOptions()


class Text:
    def __init__(self, engine: Engine) -> None:
        self._vocabulary = Vocabulary(engine.vocab_size, engine.tokenizer, engine.max_model_len)

    def ids(self, prompt: object, name: str, chat: ChatOptions = _NO_OPTIONS) -> list[int]:
        """What the engine would make of this prompt."""
        ids: list[int] = self._vocabulary.prompt_ids(prompt, name, chat).tolist()
        return ids

    def plain_ids(self, given: str | list[int], name: str) -> list[int]:
        """Without the special tokens that begin a prompt."""
        ids: list[int] = self._vocabulary.completion_ids(given, name).tolist()
        return ids

    def decoded(self, given: list[int], name: str, *, special_tokens: bool) -> str:
        """As the tokenizer decodes a whole text."""
        self._vocabulary.require_tokenizer(f"the text of {name}")
        decode, ids = self._vocabulary.tokenizer.decode, self.plain_ids(given, name)
        skips = not special_tokens
        return str(decode(ids, skip_special_tokens=skips, clean_up_tokenization_spaces=False))

    def after(self, prompt: list[int], *, special_tokens: bool) -> Detokenizer:
        """Without a tokenizer, all text is empty."""
        if self._vocabulary.tokenizer is None:
            return Detokenizer(lambda token: b"", ())
        return self._vocabulary.detokenizer(prompt, special_tokens=special_tokens)

    def tokens_after(self, prompt: list[int], *, as_ids: bool = False) -> Detokenizer:
        """For the tokens beside logprobs. Without a tokenizer, each is named by its id."""
        if as_ids or self._vocabulary.tokenizer is None:
            return Detokenizer(lambda token: b"token_id:%d" % token, ())
        return self.after(prompt, special_tokens=True)

    def before_stop(self, rollout: Rollout, *, special_tokens: bool = False) -> str:
        ids, stop = rollout.token_ids, rollout.stop_reason
        shown = self.after(rollout.prompt_ids, special_tokens=special_tokens)
        if not isinstance(stop, str):
            return shown.add(ids if stop is None else ids[:-1], final=True)
        # The string was found among special tokens too, which this text may leave out.
        whole = self.after(rollout.prompt_ids, special_tokens=True)
        pieces = [whole.add([token]) for token in ids]
        text = "".join(pieces)
        left, kept = find_stop(text, stop, len(text) - len(pieces[-1])), []
        for token, piece in zip(ids, pieces, strict=True):
            kept.append(shown.add([token])[: max(left, 0)])
            left -= len(piece)
        return "".join(kept)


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


def token_texts(
    detokenizer: Detokenizer, ids: list[int], others: list[list[int]], *, final: bool
) -> list[tuple[str, list[str]]]:
    """What each token adds to the text, and what each of the others would have in its place."""
    texts = []
    for index, (token, row) in enumerate(zip(ids, others or [[]] * len(ids), strict=True), 1):
        is_last = final and index == len(ids)
        instead = [detokenizer.peek([each], final=is_last) for each in row]
        texts.append((detokenizer.add([token], final=is_last), instead))
    return texts
