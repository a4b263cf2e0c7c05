"""A tokenizer's chat template, and what it does with each form of a message."""

import functools
import itertools
import json
import operator
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rollout import checks, limits
from rollout.chat.messages import (
    Message,
    Rewrite,
    checked_messages,
    functions,
    has_parts,
    plain_data,
    possible_rewrites,
    rewritten,
)
from rollout.errors import RequestError

# Arguments of `apply_chat_template` that are no variables of the template.
_NOT_FOR_THE_TEMPLATE = re.compile(
    r"conversation|messages|tools|chat_template|tokenize|tokenizer_kwargs|padding|truncation"
    r"|max_length|return_(tensors|dict|assistant_tokens_mask)"
)
# Names that matter even if the template does not spell them, or that only link a reply to its call.
_NEED_NO_MENTION = {
    "role", "content", "tool_call_id", "add_generation_prompt", "continue_final_message",
    "sanitize_control_tokens",
}  # fmt: skip
_REASONING = {"reasoning", "reasoning_content", "thinking"}  # transformers takes one for another.
# What a template leaves of a form that it does not take: parts printed as a list, JSON encoded
# twice, and absent content.
_GARBLED = re.compile(r"""['"]type['"]: ?['"]text['"]|\\"probe\\"|None""")


class ChatOptions(NamedTuple):
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = {}

    @classmethod
    def checked(cls, tools: object, chat_template_kwargs: object) -> "ChatOptions":
        try:
            tools, variables = plain_data(tools), plain_data(chat_template_kwargs)
        except RecursionError:
            raise RequestError("tools or chat_template_kwargs is nested too deeply") from None
        if not isinstance(tools, list | None):
            raise RequestError(f"tools must be a list of JSON schemas, not {checks.shown(tools)}")
        if not isinstance(variables, dict | None):
            raise RequestError(
                f"chat_template_kwargs must be a dict, not {checks.shown(variables)}"
            )
        for name in variables or ():
            if not isinstance(name, str) or _NOT_FOR_THE_TEMPLATE.fullmatch(name):
                raise RequestError(f"chat_template_kwargs cannot set {checks.shown(name)}")
        return cls(tools or None, variables or {})


class ChatTemplate:
    """Any thread may call it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._probed = functools.lru_cache(64)(self._probe)

    def ids(
        self,
        given: Sequence[Any],
        options: ChatOptions,
        name: str,
        check_length: Callable[[int, Callable[[], str]], None],
    ) -> list[int]:
        """Before tokenising, `check_length` gets the input's size and a call that renders it."""
        try:
            messages = checked_messages(given, name)
            size = len(str((messages, options)))
            checks.within(name, size, limits.TEXT_CHARACTERS, "characters")
            rewrites, dropped = self._probed(json.dumps(_skeleton(messages)))
            apply = functools.partial(self._apply, rewritten(messages, rewrites), options)
            check_length(size, lambda: apply(tokenize=False))
            ids: list[int] = apply(tokenize=True)
        except RequestError:
            raise
        except Exception as error:  # A template may raise anything.
            raise RequestError(f"{name}: the chat template failed: {error}") from error
        if ignored := [*dropped, *self._unmentioned(messages, options)]:
            warnings.warn(f"the chat template leaves out {', '.join(ignored[:8])}", stacklevel=6)
        return ids

    @functools.cached_property
    def generation_prompt(self) -> list[int]:
        """The ids that open the assistant's turn, or none if there is no template."""

        def ids(content: str, *, opens: bool) -> list[int]:
            options = ChatOptions(variables={"add_generation_prompt": opens})
            return list(self._apply([{"role": "user", "content": content}], options, tokenize=True))

        try:
            closed, opened, other = (
                ids("x", opens=False),
                ids("x", opens=True),
                ids("y", opens=True),
            )
        except Exception:
            return []
        ending = opened[len(opened) - _shared_length(opened[::-1], other[::-1]) :]
        # Some templates add nothing, as the end of the user's turn opens the assistant's.
        return opened[_shared_length(closed, opened) :] or ending

    def _apply(self, messages: list[Message], options: ChatOptions, *, tokenize: bool) -> Any:
        opens = not options.variables.get("continue_final_message")
        variables = {"add_generation_prompt": opens, **options.variables}
        return self._tokenizer.apply_chat_template(
            messages, tools=options.tools, tokenize=tokenize, return_dict=False, **variables
        )

    def _probe(self, skeleton: str) -> tuple[Sequence[Rewrite], list[str]]:
        """The fewest rewrites with which the template shows the most, and what it still drops."""
        messages = json.loads(skeleton)
        possible = possible_rewrites(messages)
        best: tuple[float, Sequence[Rewrite], list[str]] = float("inf"), possible, []
        for count in range(len(possible) + 1):
            for rewrites in itertools.combinations(possible, count):
                try:
                    ids = self._apply(rewritten(messages, rewrites), ChatOptions(), tokenize=True)
                except Exception:
                    continue
                text = self._tokenizer.decode(ids)
                dropped = _dropped(messages, text)
                if not (faults := len(dropped) + len(_GARBLED.findall(text))):
                    return rewrites, []
                best = min(best, (faults, rewrites, dropped), key=lambda each: each[0])
        return best[1], sorted(set(best[2]))

    def _unmentioned(self, messages: list[Message], options: ChatOptions) -> list[str]:
        if not (source := str(getattr(self._tokenizer, "chat_template", None) or "")):
            return []  # Mistral's own tokenizer has none, and refuses what it does not know.
        names = {*options.variables, *["tools"] * bool(options.tools)}
        for message in messages:
            names |= {
                k for k, v in message.items() if v and (k, message["role"]) != ("name", "tool")
            }
        known = _NEED_NO_MENTION | (_REASONING if any(n in source for n in _REASONING) else set())
        return sorted(checks.shown(name) for name in names - known if str(name) not in source)


def _shared_length(first: list[int], second: list[int]) -> int:
    return len(list(itertools.takewhile(bool, map(operator.eq, first, second))))


def _skeleton(messages: list[Message]) -> list[Message]:
    """The chat with a marker in place of each text, which shows where the template puts it."""
    skeleton = []
    for index, message in enumerate(messages):
        bone: Message = {"role": message["role"]}
        marker = f"text{index}of"
        if has_parts(message):
            bone["content"] = [{"type": "text", "text": marker}]
        elif "content" in message:
            content = message["content"]
            bone["content"] = content and marker if isinstance(content, str) else {"value": marker}
        if message["role"] == "tool":
            bone |= {"tool_call_id": "call00000", "name": "tool"}
        for function in functions(message):
            is_text = isinstance(function.get("arguments"), str)
            probe = {"name": f"call{index}of", "arguments": '{"probe": 1}' if is_text else {"a": 1}}
            call = {"id": "call00000", "type": "function", "function": probe}
            bone.setdefault("tool_calls", []).append(call)
        skeleton.append(bone)
    return skeleton


def _dropped(skeleton: list[Message], text: str) -> list[str]:
    shown = set(re.findall(r"(?:text|call)\d+of", text))
    return [
        f"the {what} of a {checks.shown(message['role'])} message"
        for index, message in enumerate(skeleton)
        for what, kind in (("content", "text"), ("tool_calls", "call"))
        if message.get(what) and f"{kind}{index}of" not in shown
    ]
