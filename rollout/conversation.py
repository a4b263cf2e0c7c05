"""An episode of several turns, kept as ids."""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

from rollout.chat.messages import Message, checked_messages
from rollout.chat.replies import ReplyParser, ToolCall, response_template, template_source
from rollout.chat.template import ChatOptions
from rollout.errors import EngineStateError, RequestError
from rollout.inputs import InputProcessor
from rollout.prompts import is_chat
from rollout.request import Request
from rollout.results import Rollout
from rollout.sampling.params import SamplingParams


@dataclass(frozen=True, kw_only=True)
class Reply:
    """An assistant's turn. `rollout` has the tokens of the last call that added to it."""

    content: str
    reasoning: str
    tool_calls: list[ToolCall]
    rollout: Rollout


class Conversation:
    """Make one with `engine.conversation`. A sampled id is never tokenised again, so the model sees
    its earlier turns as it wrote them, even where the chat template would rewrite them.

    Attributes:
        messages: The episode as a chat, for reading and for rewards.
        token_ids: All ids up to the end of the last turn. The lists below have an entry for each.
        loss_mask: Whether the policy chose it.
        logprobs, versions: As in a `Rollout`, or 0 and -1 for an id that was not sampled.
    """

    def __init__(
        self,
        messages: Sequence[Any],
        chat: ChatOptions,
        inputs: InputProcessor,
        generate: Callable[..., list[Rollout]],
        submit: Callable[..., Request],
    ) -> None:
        if not is_chat(messages):
            raise RequestError("a conversation starts from a list of chat messages")
        self._inputs, self._generate, self._submit = inputs, generate, submit
        opening = inputs.vocabulary.prompt_ids(messages, "the conversation", chat).tolist()
        self._template = response_template(inputs.vocabulary.tokenizer, chat.tools)
        variables = {k: v for k, v in chat.variables.items() if k != "continue_final_message"}
        self._chat = ChatOptions(chat.tools, variables)
        self.messages: list[Message] = checked_messages(messages, "the conversation")
        self.token_ids: list[int] = []
        self.loss_mask: list[bool] = []
        self.logprobs: list[float] = []
        self.versions: list[int] = []
        self._append_context(opening)
        self._prompt_length = self._turn_start = len(opening)
        self._reply: Reply | None = None
        self._added: list[Message] = []  # Since that reply.
        self._added_ids: list[int] = []
        self._is_busy = False

    @property
    def prompt_ids(self) -> list[int]:
        """Those of the opening messages."""
        return self.token_ids[: self._prompt_length]

    @property
    def completion_ids(self) -> list[int]:
        """All the rest. With `prompt_ids`, they are what `train.logprob` takes."""
        return self.token_ids[self._prompt_length :]

    def generate(self, params: SamplingParams | None = None) -> Reply:
        """Takes the assistant's next turn, or goes on with one that was cut short."""
        with self._turn(params) as prompt:
            return self._take(*self._generate([prompt], params, progress=False))

    async def generate_async(
        self, params: SamplingParams | None = None, *, priority: int = 0
    ) -> Reply:
        """As `generate`, but it waits out a pause or a sleep, as `submit` does."""
        with self._turn(params) as prompt:
            return self._take(*await self._submit(prompt, params, priority=priority))

    def add(self, *messages: Any) -> None:
        """Tool results or a user's messages. Their ids join the episode with its next turn."""
        self._require_idle()
        new = checked_messages(messages, "the new messages")
        if self._reply is None:
            raise RequestError("the opening messages await the assistant's turn: call generate()")
        if any(each["role"] == "assistant" for each in new):
            raise RequestError("an assistant's message can only be generated, not added")
        self._added_ids = self._ids_between_turns(self._reply, self._added + new)
        self._added, self.messages = self._added + new, self.messages + new

    def fork(self) -> Self:
        """A copy that goes on by itself. The two share their KV up to here."""
        self._require_idle()
        twin = copy.copy(self)
        twin.messages = copy.deepcopy(self.messages)
        for name in ("token_ids", "loss_mask", "logprobs", "versions"):
            setattr(twin, name, list(getattr(self, name)))
        return twin

    @contextmanager
    def _turn(self, params: SamplingParams | None) -> Iterator[list[int]]:
        self._require_idle()
        if isinstance(params, SamplingParams) and params.n != 1:
            raise RequestError(f"a turn is one sample, not n={params.n}: fork the conversation")
        if self._reply and self._reply.rollout.finish_reason == "stop" and not self._added:
            raise RequestError("the assistant has had its turn: add() a message first")
        self._is_busy = True
        try:
            yield self.token_ids + self._added_ids
        finally:
            self._is_busy = False

    def _take(self, rollout: Rollout) -> Reply:
        if self._added:
            self._append_context(self._added_ids)
            self._turn_start, self._added, self._added_ids = len(self.token_ids), [], []
        elif self._reply is not None:
            self.messages.pop()  # It is the same turn, which has grown.
        self.token_ids += rollout.token_ids
        self.loss_mask += [not each for each in rollout.forced or [False] * len(rollout.token_ids)]
        self.logprobs += rollout.logprobs
        self.versions += rollout.versions
        self._reply = reply = self._parsed(rollout)
        self.messages.append(_as_message(reply))
        return reply

    def _parsed(self, rollout: Rollout) -> Reply:
        vocabulary, before = self._inputs.vocabulary, self.token_ids[: self._turn_start]
        ids = self.token_ids[self._turn_start :]
        is_own_template = bool(getattr(vocabulary.tokenizer, "response_template", None))
        if ids and ids[-1] in self._inputs.end_ids and not is_own_template:
            ids = ids[:-1]
        last = before[-ReplyParser.PROMPT_TOKENS :]
        opening = vocabulary.detokenizer([], special_tokens=True).add(last)
        text = vocabulary.detokenizer(before, special_tokens=True).add(ids, final=True)
        parts = ReplyParser(self._template, opening, self._chat.tools).add(text, final=True)
        return Reply(**vars(parts), rollout=rollout)

    def _ids_between_turns(self, reply: Reply, added: list[Message]) -> list[int]:
        """What the template puts after an assistant's turn. Two chats that differ only in that turn
        share it, from the id that ends the turn on."""
        source = template_source(self._inputs.vocabulary.tokenizer)

        def render(mark: str) -> list[int]:
            turn: Message = {"role": "assistant", "content": mark}
            if reply.tool_calls and "tool_calls" in source:
                function = {"name": reply.tool_calls[-1].name or "tool", "arguments": {"a": mark}}
                call = {"id": "call00000", "type": "function", "function": function}
                turn |= {"content": "", "tool_calls": [call]}
            chat = [{"role": "user", "content": "?"}, turn, *added]
            ids = self._inputs.vocabulary.prompt_ids(chat, "the new messages", self._chat)
            return list(ids[::-1].tolist())

        first = render("x")
        shared = first[: len(list(takewhile(bool, map(operator.eq, first, render("y")))))][::-1]
        end_ids = self._inputs.end_ids
        end = next((at for at, token in enumerate(shared) if token in end_ids), None)
        if end is None or len(shared) == len(first):
            raise RequestError(
                "the chat template must write an assistant's turn, and then an end id"
            )
        is_closed = len(self.token_ids) > self._turn_start and self.token_ids[-1] in end_ids
        return shared[end + is_closed :]

    def _append_context(self, ids: list[int]) -> None:
        self.token_ids += ids
        self.loss_mask += [False] * len(ids)
        self.logprobs += [0.0] * len(ids)
        self.versions += [-1] * len(ids)

    def _require_idle(self) -> None:
        if self._is_busy:
            raise EngineStateError("this conversation is taking a turn: wait for it, or fork first")


def _as_message(reply: Reply) -> Message:
    message: Message = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": each.name, "arguments": each.arguments}}
            for each in reply.tool_calls
        ]
    return message
