"""Lists the server's routes, each with bodies that together use every field that it accepts.

The routes read their own bodies, so there is no OpenAPI schema. This watches FastAPI and pydantic.
"""

import json
from contextlib import contextmanager
from unittest import mock

import uvicorn
from fastapi import APIRouter
from fastapi.testclient import TestClient
from pydantic import BaseModel

UNKNOWN = {"no_such_field": 1}
EXAMPLES = {"boolean": True, "integer": 1, "number": 0.5, "string": "a"}


def calls(main, model):
    """Lines such as `POST /abort_request {"rid": "a"}`, for the server that `main` starts."""
    lines = []

    def probe(server, sockets):
        client = TestClient(server.config.app)
        for method, path in sorted(routes):
            with _validating_models() as models:
                client.request(method, path, json=UNKNOWN)
            schema = models[0].model_json_schema() if models else None
            bodies = _values(schema, schema.get("$defs")) if schema else [None]
            lines.extend(f"{method} {path} {json.dumps(body)}" for body in bodies)

    with _added_routes() as routes, mock.patch.object(uvicorn.Server, "run", probe):
        assert main(["serve", str(model), "--device", "cpu", "--port", "0"]) == 0
    return list(dict.fromkeys(line.removesuffix(" null") for line in lines))


@contextmanager
def _added_routes():
    routes, add = set(), APIRouter.add_api_route

    def noting(router, path, endpoint, **options):
        routes.update((method, router.prefix + path) for method in options["methods"])
        return add(router, path, endpoint, **options)

    with mock.patch.object(APIRouter, "add_api_route", noting):
        yield routes


@contextmanager
def _validating_models():
    models, validate = [], BaseModel.model_validate.__func__

    def noting(model, *arguments, **options):
        models.append(model)
        return validate(model, *arguments, **options)

    with mock.patch.object(BaseModel, "model_validate", classmethod(noting)):
        yield models


def _values(schema, definitions):
    """A value for each form that a JSON Schema allows. The first is the smallest."""
    if "$ref" in schema:
        return _values(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if "anyOf" in schema:
        return [value for each in schema["anyOf"] for value in _values(each, definitions)]
    if "const" in schema or "enum" in schema:
        return schema.get("enum") or [schema["const"]]
    match schema["type"]:
        case "null":  # It counts as absent.
            return []
        case "array" if schema.get("maxItems") == 0:
            return [[]]
        case "array":
            return [[item] for item in _values(schema["items"], definitions)]
        case "object" if "properties" in schema:
            fields = {n: _values(each, definitions) for n, each in schema["properties"].items()}
            least = {name: fields[name][0] for name in schema.get("required", ())}
            return [least, *(least | {n: value} for n in fields for value in fields[n])]
        case "object":
            inner = schema["additionalProperties"]
            return [{} if inner is True else {"1": _values(inner, definitions)[0]}]
        case kind:
            return [EXAMPLES[kind]]
