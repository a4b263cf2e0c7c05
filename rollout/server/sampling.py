"""The sampling settings that dialects share, by the names that `SamplingParams` has for them."""

from typing import Annotated, Any

from pydantic import Field

from rollout import RequestError
from rollout.sampling.params import GRAMMAR_FIELDS
from rollout.server.wire import Body, Count, Empty, Ids, Json, Off, Texts

_SpelledId = Annotated[str, Field(max_length=10)]


class SharedSampling(Body):
    temperature: float = 1
    top_k: int = Field(0, lt=2**31)
    top_p: float = 1
    min_p: float = 0
    logit_bias: dict[_SpelledId, float] | None = None
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    stop: str | Texts = Field([])
    stop_token_ids: Ids = Field([])
    ignore_eos: bool = False

    def listed(self) -> int:
        """How many ids and strings each sample must hold."""
        return len(self.logit_bias or ()) + len(self.stop) + len(self.stop_token_ids)


class _StructuredOutputs(Body):
    json_schema: str | Json | None = Field(None, alias="json")
    regex: str | None = None
    choices: Texts | None = Field(None, alias="choice")
    json_object: bool = False
    disable_any_whitespace: Off = False
    disable_additional_properties: Off = False

    def grammar(self) -> dict[str, Any]:
        given = self.model_dump(include=set(GRAMMAR_FIELDS), exclude_none=True)
        if len(given) + self.json_object != 1:
            raise RequestError("structured_outputs needs one of json, regex, choice or json_object")
        return given or {"json_schema": {"type": "object"}}


class VllmSampling(SharedSampling):
    """vLLM's sampling settings. Its OpenAI routes have them at the top of the body."""

    n: Count = 1
    seed: int | None = None
    max_tokens: Count | None = None
    min_tokens: Count = 0
    structured_outputs: _StructuredOutputs | None = None
    prompt_logprobs: Count | None = None
    bad_words: Empty = Field([])
    watermarking: Off = False
    spaces_between_special_tokens: bool = True  # No fast tokenizer reads it.
    stream_interval: Count = 1  # Tokens are sent as they come.

    def settings(self) -> dict[str, Any]:
        """Arguments of `SamplingParams`. `max_tokens=0` only scores, so it sets no limit."""
        if self.max_tokens == 0 and not self.scores_prompt():
            raise RequestError("max_tokens must be at least 1, unless the call scores its prompt")
        own = self.model_dump(include={*SharedSampling.model_fields, "n", "seed", "min_tokens"})
        grammar = self.structured_outputs.grammar() if self.structured_outputs else {}
        return own | grammar | {"max_tokens": self.max_tokens or None}

    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None
