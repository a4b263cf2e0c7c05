"""JSON in and out: bodies, answers, streams of events and refusals."""

import re
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus
from typing import Annotated, Any, Literal, Self

import fastapi
from fastapi.responses import Response, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json, to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from rollout import EngineStateError, RequestError, RolloutError, TransferError

Http = fastapi.Request
Json = dict[str, Any]
Count = Annotated[int, Field(ge=0, lt=2**31)]
Ids = Annotated[list[Count], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
Objects = Annotated[list[Json], Field(fail_fast=True)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
# For a feature that this server lacks: the value that does not ask for it.
Off = Literal[False]
Empty = Annotated[list[Any], Field(max_length=0)]

_STATUSES = {ValueError: 400, TransferError: 502, EngineStateError: 503}
_NULL_IS_NO_LIMIT = ("max_tokens", "max_new_tokens")
_UNION_MEMBER = re.compile(r"(constrained-)?(str|int)$|(list|dict|function-\w+)\[")
_MOST_CHARACTERS = 2000  # A message may quote what it refuses.


class Body(BaseModel):
    """A JSON object with no field but those declared. One that is null counts as absent."""

    model_config = ConfigDict(extra="forbid", strict=True, protected_namespaces=())

    @classmethod
    async def read(cls, http: Http) -> Self:
        return cls.checked(await read_json(http))

    @classmethod
    def checked(cls, given: object) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)
            raise RequestError("; ".join(map(_problem, problems[:8]))) from error

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> Json:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        meant = cls.model_fields.keys() & _NULL_IS_NO_LIMIT
        return {name: value for name, value in given.items() if value is not None or name in meant}


def as_number(given: object) -> object:
    """Some clients send a number as its digits."""
    is_digits = isinstance(given, str) and given.isdecimal() and len(given) < 20
    return int(str(given)) if is_digits else given


async def read_json(http: Http) -> Json:
    """An empty body is an empty object."""
    try:
        given = from_json(await http.body() or b"{}")
    except ValueError as error:
        raise RequestError(f"the body is not JSON: {error}") from error
    except ClientDisconnect as error:
        raise RequestError("the client left before the body's end") from error
    if not isinstance(given, dict):
        raise RequestError("the body: must be a JSON object")
    return given


def answer(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encoded(value), status, headers, "application/json")


def event_stream(events: AsyncIterator[Json]) -> Response:
    """The status has left by the time that one fails, so an error is an event too."""

    async def lines() -> AsyncIterator[bytes]:
        try:
            async for event in events:
                yield b"data: %b\n\n" % _encoded(event)
        except RolloutError as error:
            yield b"data: %b\n\n" % _encoded(_failure(error)[0])
        yield b"data: [DONE]\n\n"

    return StreamingResponse(lines(), media_type="text/event-stream")


async def refusal(http: Http, error: Exception) -> Response:
    return answer(*_failure(error), getattr(error, "headers", None))


def _failure(error: Exception) -> tuple[Json, int]:
    """One shape, in which the clients of every dialect find the message."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, RolloutError):
        status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
        message = str(error)
    else:
        status, message = 500, f"the server failed with {error!r}"
    message = message[:_MOST_CHARACTERS]
    details = {"message": message, "type": HTTPStatus(status).name.lower(), "code": status}
    return {"success": False, "message": message, "error": details}, status


def _problem(error: ErrorDetails) -> str:
    path = map(str, error["loc"])  # It also names the member of a union that was tried.
    field = ".".join(part for part in path if not _UNION_MEMBER.match(part))
    if error["type"] == "extra_forbidden":
        return f"{field} is not supported"
    if error["type"] == "literal_error":
        return f"{field} is supported only as {error['ctx']['expected']}"
    if error["type"] == "too_long" and not error["ctx"]["max_length"]:
        return f"{field} is supported only if empty"
    return f"{field or 'the body'}: {error['msg'].removeprefix('Value error, ')}"


def _encoded(value: object) -> bytes:
    """A float has the digits that give back its every bit."""
    return to_json(value, inf_nan_mode="null")
