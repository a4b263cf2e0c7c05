"""Checks chat messages, and rewrites OpenAI's forms for the templates that do not take them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from rollout import checks, limits
from rollout.errors import RequestError

Message = dict[str, Any]

Rewrite = Literal["join_parts", "parse_arguments", "fill_content"]
"""Text parts become one string, a call's JSON text a mapping, and absent content "". """

_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file")


def plain_data(value: Any) -> Any:
    """A copy in dicts and lists. Tables give arrays for lists, and None for a field that a row
    lacks; OpenAI's client gives pydantic models."""
    if hasattr(value, "model_dump") and not isinstance(value, type):
        value = value.model_dump(exclude_none=True)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain_data(each) for key, each in value.items()}
    return [plain_data(each) for each in value] if isinstance(value, list | tuple) else value


def is_message(value: object) -> bool:
    return hasattr(value, "role") or (isinstance(value, Mapping) and "input_ids" not in value)


def checked_messages(given: Sequence[Any], name: str) -> list[Message]:
    checks.within(name, len(given), limits.MESSAGES, "messages")
    messages = []
    for index, message in enumerate(map(plain_data, given)):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise RequestError(
                f'{name}: each chat message must be a dict with a "role"; ids go in a plain list'
            )
        if "content" not in message and "tool_calls" not in message:
            raise RequestError(f'{name}: each chat message must have "content" or "tool_calls"')
        messages.append({key: value for key, value in message.items() if value is not None})
        if has_parts(message):
            messages[-1]["content"] = [
                _text_part(part, f"message {index} of {name}") for part in message["content"]
            ]
    return messages


def has_parts(message: Message) -> bool:
    """A tool's reply may be any other list too."""
    if not isinstance(content := message.get("content"), list):
        return False
    kinds = [part.get("type") for part in content if isinstance(part, dict)]
    return message["role"] != "tool" or any(kind in _TEXT_PARTS + _MEDIA_PARTS for kind in kinds)


def functions(message: Message) -> list[dict[str, Any]]:
    """The name and the arguments of each tool call."""
    calls = message.get("tool_calls")
    calls = [each for each in calls if isinstance(each, dict)] if isinstance(calls, list) else []
    return [call["function"] if isinstance(call.get("function"), dict) else call for call in calls]


def possible_rewrites(messages: list[Message]) -> list[Rewrite]:
    applies = (
        any(map(has_parts, messages)),
        any(isinstance(f.get("arguments"), str) for each in messages for f in functions(each)),
        any("content" not in each for each in messages),
    )
    return [rewrite for rewrite, does in zip(get_args(Rewrite), applies, strict=True) if does]


def rewritten(messages: list[Message], rewrites: Sequence[Rewrite]) -> list[Message]:
    messages = list(plain_data(messages))
    for message in messages:
        if "join_parts" in rewrites and has_parts(message):
            message["content"] = "".join(part["text"] for part in message["content"])
        if "fill_content" in rewrites:
            message.setdefault("content", "")
        for function in functions(message) if "parse_arguments" in rewrites else ():
            if isinstance(text := function.get("arguments"), str):
                function["arguments"] = _parsed_arguments(text)
    return messages


def _text_part(part: object, name: str) -> dict[str, str]:
    part = {"text": part} if isinstance(part, str) else part
    kind = part.get("type", "text") if isinstance(part, dict) else type(part).__name__
    if not isinstance(part, dict) or kind not in _TEXT_PARTS:
        raise RequestError(
            f"{name} has a part of type {checks.shown(kind)}; only text is supported"
        )
    if not isinstance(text := part.get("text"), str):
        raise RequestError(f'{name} has a text part without a string under "text"')
    return {"type": "text", "text": text}


def _parsed_arguments(text: str) -> Any:
    try:
        return json.loads(text or "{}")
    except ValueError as error:
        raise RequestError(
            f"a tool call's arguments are not JSON ({error}), and this chat template needs them "
            f"parsed: {checks.shown(text)}"
        ) from error
