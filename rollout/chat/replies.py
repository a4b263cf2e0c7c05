"""Splits an assistant's turn into content, reasoning and tool calls, with transformers' parser."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from rollout.errors import RequestError

_REASONING = ("reasoning_content", "reasoning", "thinking")
_JSON = {"content": "json", "content_args": {"allow_non_json": True}}
_NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_HERMES = {
    "open": "<tool_call>", "close": "</tool_call>", **_JSON, "transform": {"function": "{content}"},
}  # fmt: skip
_QWEN_XML = {
    "open_pattern": r"<tool_call>\s*+(?:<function=(?P<name>[^>\n]*)>|(?P<name>)(?=[^<]|<[^f]))",
    "close": "</tool_call>",
    "content": "xml-inline",
    "content_args": {
        "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
    },
    **_NAMED,
}
_LLAMA = {
    "open_pattern": r'(?:<\|python_tag\|>)?\{\s*"name":\s*"(?P<name>[^"]*)",\s*"parameters":',
    "close_pattern": r"\}\s*\Z",
    **_JSON,
    **_NAMED,
}
# Each way to write a call, under a pattern that the chat templates with that way contain.
_CALLS = {
    r"<function=": _QWEN_XML,
    r"<tool_call>(?:\\n|\s)*\{": _HERMES,
    r'"parameters": \'': _LLAMA,
}


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """If it is malformed, `error` says why, `name` may be empty, and `arguments` is."""

    name: str
    arguments: dict[str, Any]
    text: str  # As the model wrote it, inside the call's delimiters.
    error: str | None


@dataclass
class Parts:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def extend(self, more: "Parts") -> "Parts":
        self.content += more.content
        self.reasoning += more.reasoning
        self.tool_calls += more.tool_calls
        return self


def template_source(tokenizer: Any) -> str:
    """Mistral's own tokenizer has no template, but writes calls."""
    return str(getattr(tokenizer, "chat_template", None) or "tool_calls")


def response_template(tokenizer: Any, tools: Sequence[Any] | None) -> dict[str, Any]:
    """The tokenizer's own, or else one for the way that its chat template writes a call."""
    if not find_spec("transformers.utils.chat_parsing"):
        raise RequestError('parsing replies needs: pip install "transformers>=5.17"')
    if own := getattr(tokenizer, "response_template", None):
        return dict(own)
    source = template_source(tokenizer)
    calls = next((each for mark, each in _CALLS.items() if re.search(mark, source)), None)
    if calls is None and "tool_calls" in source and tools:
        raise RequestError(
            "this chat template writes tool calls in a way that is not known here; set the "
            "tokenizer's response_template, as transformers describes"
        )
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"repeats": True, **(calls or _HERMES)},
        "content": {},
    }
    return {"start_anchor_pattern": r"\A.*?(?=<think>\s*\Z|\Z)", "fields": fields}


class ReplyParser:
    """Follows one turn. Its results join to the same parts, wherever the text was cut."""

    PROMPT_TOKENS = 64  # The end of the prompt that it needs: enough for a generation prompt.

    def __init__(self, template: dict[str, Any], prompt: str, tools: Sequence[Any] | None) -> None:
        """`prompt` may have opened the reasoning. All text has its special tokens."""
        from transformers.utils.chat_parsing import ResponseParser

        self._parser: Any = ResponseParser(template, prefix=prompt, tools=tools)
        self._call = ""
        self._spaces: dict[str, str] = {}  # Of each part that has begun: held until more follows.

    def add(self, text: str, *, final: bool = False) -> Parts:
        parts = Parts()
        # The parser raises at a call that its template cannot read, and drops that feed's events.
        for piece in re.split(r"(?=<)|(?<=[>\n])", text):
            self._take(parts, piece)
        if final:
            self._take(parts, None)
        return parts

    def _take(self, parts: Parts, text: str | None) -> None:
        if self._parser is None:
            return
        try:
            events = self._parser.finalize()[1] if text is None else self._parser.feed(text)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            self._parser, cause = None, str(error).partition("\n")[0]
            parts.tool_calls.append(_malformed("", self._call, cause))
            return
        for event in events:
            name, chunk = event["field"], event.get("text", "")
            if name == "content":
                parts.content += self._stripped("content", chunk)
            elif name in _REASONING:
                parts.reasoning += self._stripped("reasoning", chunk)
            elif name == "tool_calls":
                self._call += chunk
                if event["type"] == "region_close":
                    found = event["value"] if isinstance(event["value"], list) else [event["value"]]
                    parts.tool_calls += [tool_call(each["function"], self._call) for each in found]
                    self._call = ""

    def _stripped(self, part: str, chunk: str) -> str:
        text = self._spaces[part] + chunk if part in self._spaces else chunk.lstrip()
        if text:
            self._spaces[part] = text[len(text.rstrip()) :]
        return text.rstrip()


def tool_call(function: object, text: str) -> ToolCall:
    """`function` is what the text parsed to, or a string if it is no JSON."""
    if not isinstance(function, dict):
        return _malformed("", text, "the call is not a JSON object")
    name, arguments = function.get("name"), function.get("arguments", {})
    if not (name and isinstance(name, str)):
        return _malformed("", text, "the call names no function")
    if not isinstance(arguments, dict):
        return _malformed(name, text, "the call's arguments are not a JSON object")
    return ToolCall(name=name, arguments=arguments, text=text.strip(), error=None)


def _malformed(name: str, text: str, error: str) -> ToolCall:
    return ToolCall(name=name, arguments={}, text=text.strip(), error=error)
