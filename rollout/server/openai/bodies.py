"""The fields that each route takes. Those that OpenAI lacks have the names that vLLM gives them."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import Field

from rollout import RequestError, SamplingParams
from rollout.chat.template import ChatOptions
from rollout.server.sampling import SharedSampling
from rollout.server.wire import Body, Count, Ids, Json, Texts

_Objects = Annotated[list[Json], Field(fail_fast=True)]


class _StreamOptions(Body):
    include_usage: bool = False


class _Schema(Body):
    name: str = ""
    description: str = ""
    strict: bool = True  # An output always follows its schema.
    definition: Json = Field(alias="schema")


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    def definition(self) -> Json | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise RequestError('response_format has a json_schema if its type is "json_schema"')
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class _Sampling(SharedSampling):
    """The fields that `SamplingParams` has too."""

    n: Count = 1
    seed: int | None = None
    max_tokens: Count | None = None
    min_tokens: Count = 0


class Call(_Sampling):
    model: str | None = None
    user: str = ""
    response_format: _Format | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False

    @abstractmethod
    def prompts(self) -> list[Any]: ...

    @abstractmethod
    def alternatives(self) -> int | None:
        """How many likeliest tokens go with each logprob. None asks for no logprobs."""

    def chat_options(self) -> ChatOptions:
        return ChatOptions()

    def params(self) -> SamplingParams:
        return SamplingParams(
            top_logprobs=self.alternatives() or 0,
            json_schema=self.response_format.definition() if self.response_format else None,
            **self.model_dump(include=set(_Sampling.model_fields)),
        )


class Completion(Call):
    prompt: str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)]
    max_tokens: Count | None = 16
    logprobs: Count | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    def prompts(self) -> list[Any]:
        prompt = self.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt) if is_batch else [prompt]

    def alternatives(self) -> int | None:
        if self.stream and self.logprobs:
            raise RequestError("logprobs above 0 is not supported with stream")
        return self.logprobs


class _Message(Body):
    role: str
    content: str | _Objects | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: _Objects | None = None


class Chat(Call):
    messages: list[_Message] = Field([], fail_fast=True)
    input_ids: Ids | None = None
    tools: _Objects | None = None
    tool_choice: Literal["none"] | None = None
    chat_template_kwargs: Json | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0

    def model_post_init(self, context: object) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens

    def prompts(self) -> list[Any]:
        if bool(self.messages) == (self.input_ids is not None):
            raise RequestError("give either messages or input_ids")
        return [[dict(each) for each in self.messages] or self.input_ids]

    def chat_options(self) -> ChatOptions:
        if self.tools and self.tool_choice is None:
            raise RequestError(
                'tools need tool_choice "none": they reach the chat template, but a reply comes as '
                "text and is not parsed into tool_calls"
            )
        return ChatOptions.checked(self.tools, self.chat_template_kwargs)

    def alternatives(self) -> int | None:
        if self.top_logprobs and (self.stream or not self.logprobs):
            raise RequestError("top_logprobs needs logprobs, and is not supported with stream")
        return self.top_logprobs if self.logprobs else None
