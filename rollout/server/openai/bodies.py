"""The fields that each route takes. Those that OpenAI lacks have the names that vLLM gives them."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import Field

from rollout import RequestError, SamplingParams
from rollout.chat.template import ChatOptions
from rollout.server.sampling import VllmSampling
from rollout.server.wire import Body, Count, Empty, Ids, Json, Objects, Off, Texts


class _StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False  # Events are never padded.
    continuous_usage_stats: Off = False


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


class _Harmless(VllmSampling):
    """Fields that change no result here. Clients and routers add many to every call."""

    user: str = ""
    safety_identifier: str = ""
    metadata: Json | None = None
    store: bool = False
    service_tier: str = "auto"
    session_id: str = ""
    prompt_cache_key: str = ""
    cache_salt: str = ""  # A cached prefix has the bits of a computed one.
    skip_special_tokens: Literal[True] = True
    no_stop_trim: Off = False
    include_stop_str_in_output: Off = False
    return_hidden_states: Off = False
    return_routed_experts: Off = False
    use_beam_search: Off = False
    length_penalty: float = 1  # Only beam search reads it.


class Call(_Harmless):
    model: str | None = None
    lora_path: str | None = None
    request_id: str | None = None
    priority: int = 0
    response_format: _Format | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_weight_versions: bool = False

    @abstractmethod
    def prompts(self) -> list[Any]: ...

    @abstractmethod
    def alternatives(self) -> int | None:
        """How many likeliest tokens go with each logprob. None asks for no logprobs."""

    def chat_options(self) -> ChatOptions:
        return ChatOptions()

    def params(self, **others: Any) -> SamplingParams:
        if self.stream and self.scores_prompt():
            raise RequestError("echo and prompt_logprobs are not supported with stream")
        settings = self.settings()
        if self.response_format and (schema := self.response_format.definition()) is not None:
            if self.structured_outputs:
                raise RequestError("give either response_format or structured_outputs")
            settings["json_schema"] = schema
        return SamplingParams(top_logprobs=self.alternatives() or 0, **settings | others)

    def prompt_alternatives(self) -> int | None:
        """How many likeliest tokens go with each of the prompt's. None asks for no scoring."""
        return self.prompt_logprobs


class Completion(Call):
    prompt: str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)]
    max_tokens: Count | None = 16
    logprobs: Count | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""
    add_special_tokens: Literal[True] = True

    def scores_prompt(self) -> bool:
        return self.echo or super().scores_prompt()

    def prompt_alternatives(self) -> int | None:
        asked = self.prompt_logprobs, self.logprobs if self.echo else None
        return max((each for each in asked if each is not None), default=None)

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
    content: str | Objects | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_call_id: str | None = None
    tool_calls: Objects | None = None
    annotations: Empty = Field([], exclude=True)


class _Function(Body):
    name: str


class _NamedTool(Body):
    type: Literal["function"]
    function: _Function


class Chat(Call):
    messages: list[_Message] = Field([], fail_fast=True)
    input_ids: Ids | None = None
    tools: Objects | None = None
    tool_choice: Literal["none", "auto", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    # sglang-router adds these two to every call, so they cannot be what turns parsing on.
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    include_reasoning: Literal[True] = True
    modalities: list[Literal["text"]] = Field([], fail_fast=True)
    add_generation_prompt: Literal[True] = True
    add_special_tokens: Off = False
    continue_final_message: Off = False
    echo: Off = False

    def model_post_init(self, context: object) -> None:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens

    def prompts(self) -> list[Any]:
        if bool(self.messages) == (self.input_ids is not None):
            raise RequestError("give either messages or input_ids")
        return [[each.model_dump() for each in self.messages] or self.input_ids]

    def chat_options(self) -> ChatOptions:
        only_parsed = self.input_ids is not None and self.takes_calls
        return ChatOptions.checked(None if only_parsed else self.tools, self.chat_template_kwargs)

    @property
    def takes_calls(self) -> bool:
        return bool(self.tools) and self.tool_choice != "none"

    @property
    def forces_a_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def params(self, **others: Any) -> SamplingParams:
        if self.forces_a_call:
            if self.structured_outputs or (
                self.response_format and self.response_format.definition()
            ):
                raise RequestError(
                    "tool_choice forces a call, so the output can have no other format"
                )
            others["json_schema"] = self._call_schema()
        return super().params(**others)

    def _call_schema(self) -> Json:
        """Of one call, as JSON. The tools' definitions move to the root, where a `$ref` looks."""
        wanted = (
            self.tool_choice.function.name if isinstance(self.tool_choice, _NamedTool) else None
        )
        choices, definitions = [], dict[str, Any]()
        for tool in self.tools or ():
            function = tool.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise RequestError('each of tools must have a "function" with a "name"')
            if wanted not in (None, function["name"]):
                continue
            if not isinstance(schema := function.get("parameters") or {}, dict) or not isinstance(
                own := schema.get("$defs", {}), dict
            ):
                raise RequestError(f"the parameters of the tool {function['name']!r} are no schema")
            if any(definitions.setdefault(name, each) != each for name, each in own.items()):
                raise RequestError("two tools have different $defs under one name")
            fields = {"name": {"const": function["name"]}, "arguments": {"type": "object"} | schema}
            choices.append(
                {"properties": fields, "required": [*fields], "additionalProperties": False}
            )
        if not choices:
            raise RequestError(f"tool_choice asks for {wanted or 'a tool'!r}, which tools lacks")
        return {"type": "object", "anyOf": choices, "$defs": definitions}

    def alternatives(self) -> int | None:
        if self.top_logprobs and (self.stream or not self.logprobs):
            raise RequestError("top_logprobs needs logprobs, and is not supported with stream")
        return self.top_logprobs if self.logprobs else None
