"""Calls a method for a request: a message with its name in "op", and its arguments by name."""

import inspect
from collections.abc import Callable
from typing import Any

import msgspec

from rollout.errors import TransferError
from rollout.rpc.codec import Message


class Header(msgspec.Struct):
    op: str = ""
    serial: int | None = None  # An answer repeats its request's.
    error: str | None = None  # Marks an answer as a `Failure`.


class Service:
    """The methods that another process may call. Arguments must fit their annotations."""

    def __init__(self, *methods: Callable[..., Any]) -> None:
        self._methods = {each.__name__: (each, _arguments_type(each)) for each in methods}

    def dispatch(self, request: Message) -> Any:
        if (op := request.read(Header).op) not in self._methods:
            raise TransferError(f"{op!r} is none of the calls expected now: {[*self._methods]}")
        method, arguments = self._methods[op]
        return method(*msgspec.structs.astuple(request.read(arguments)))


def _arguments_type(method: Callable[..., Any]) -> type[msgspec.Struct]:
    fields = [
        (name, each.annotation, msgspec.NODEFAULT if each.default is each.empty else each.default)
        for name, each in inspect.signature(method, eval_str=True).parameters.items()
    ]
    return msgspec.defstruct(method.__name__, fields)
