"""The sampling settings that both dialects name as `SamplingParams` does."""

from typing import Annotated

from pydantic import Field

from rollout.server.wire import Body, Ids, Texts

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
