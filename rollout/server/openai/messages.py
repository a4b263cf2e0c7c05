"""A chat's reply as a message with reasoning and tool calls, whole or in deltas."""

import json
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rollout import Rollout
from rollout.chat.replies import Parts, ReplyParser, ToolCall, response_template, tool_call
from rollout.server.openai.bodies import Chat
from rollout.server.text import Holdback, Text
from rollout.server.wire import Json


@dataclass(frozen=True)
class Parsing:
    """What the samples of one call share."""

    call: Chat
    text: Text
    template: dict[str, Any]
    keeps_end_id: bool  # A tokenizer's own template expects it.

    @classmethod
    def of(cls, call: Chat, text: Text, tokenizer: Any) -> "Parsing":
        template = response_template(tokenizer, call.tools)
        fields = dict(template["fields"])
        if not call.takes_calls:
            fields.pop("tool_calls", None)
        is_own = bool(getattr(tokenizer, "response_template", None))
        return cls(call, text, template | {"fields": fields}, is_own)


class Message:
    """Follows one sample."""

    def __init__(self, parsing: Parsing, prompt: list[int], stops: Any) -> None:
        self._parsing, text = parsing, parsing.text
        opening = text.after([], special_tokens=True).add(prompt[-ReplyParser.PROMPT_TOKENS :])
        self._parser = ReplyParser(parsing.template, opening, parsing.call.tools)
        self._text, self._held = text.after(prompt, special_tokens=True), Holdback(stops)
        self.calls = 0

    def add(self, tokens: list[int], ended: Rollout | None) -> Json:
        """The fields of the message that these tokens add to."""
        call = self._parsing.call
        if call.forces_a_call:
            parts = Parts(tool_calls=[self._forced_call(ended)] if ended else [])
        elif ended is None:
            parts = self._parser.add(self._held.release(self._text.add(tokens)))
        else:
            parts = self._parser.add(self._whole_text(ended)[self._held.released :], final=True)
        calls = parts.tool_calls[: None if call.parallel_tool_calls else 1 - self.calls]
        fields: Json = {"content": parts.content or None}
        if parts.reasoning:  # vLLM has the first name, and SGLang the second.
            fields |= {"reasoning": parts.reasoning, "reasoning_content": parts.reasoning}
        if calls:
            fields["tool_calls"] = [
                _as_json(each) | ({"index": index} if call.stream else {})
                for index, each in enumerate(calls, self.calls)
            ]
        self.calls += len(calls)
        return fields

    def _whole_text(self, ended: Rollout) -> str:
        text = self._parsing.text.before_stop(ended, special_tokens=True)
        if self._parsing.keeps_end_id and isinstance(ended.stop_reason, int):
            text += self._text.token_bytes(ended.stop_reason).decode(errors="replace")
        return text

    def _forced_call(self, ended: Rollout) -> ToolCall:
        """It followed a grammar, so it is JSON unless it was cut short."""
        function = text = self._parsing.text.before_stop(ended)
        with suppress(ValueError):
            function = json.loads(text)
        return tool_call(function, text)


def _as_json(call: ToolCall) -> Json:
    """A malformed call's arguments are what the model wrote."""
    arguments = call.text if call.error else json.dumps(call.arguments, ensure_ascii=False)
    function = {"name": call.name, "arguments": arguments}
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
