"""Turns a JSON schema into text, and refuses one that llguidance could not compile safely."""

import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from rollout import checks, limits
from rollout.errors import RequestError


def schema_text(schema: Any) -> str:
    """A class stands for its `model_json_schema()`, which pydantic's models have."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if isinstance(schema, str):
        schema = checks.text("json_schema", schema, limits.GRAMMAR_CHARACTERS)
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps(parsed, allow_nan=False, default=_plain_json)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"json_schema is not valid JSON: {error}") from error
    if not isinstance(parsed, Mapping):
        raise RequestError(
            f"json_schema must be a JSON object or a pydantic model, not {checks.shown(schema)}"
        )
    return checks.text("json_schema", text, limits.GRAMMAR_CHARACTERS)


def check_schema_size(text: str) -> None:
    """Past these limits, llguidance would end the process or compile for minutes."""
    schema = json.loads(text)
    objects = [each for each, _ in _containers(schema) if isinstance(each, dict)]
    names = {name for each in objects for name in _names(each, "properties", "required")}
    checks.within("json_schema", len(names), limits.SCHEMA_PROPERTIES, "property names")
    patterns = {name for each in objects for name in _names(each, "pattern", "patternProperties")}
    size = sum(map(len, patterns))
    checks.within("json_schema", size, limits.REGEX_CHARACTERS, "characters of patterns")
    # One string may have to match all of these at once, which takes exponential time to check.
    joined = [each.get(key) for each in objects for key in ("allOf", "patternProperties")]
    widest = max((len(each) for each in joined if isinstance(each, list | dict)), default=0)
    unit = "patterns in one allOf or patternProperties"
    checks.within("json_schema", min(widest, len(patterns)), limits.SCHEMA_JOINED, unit)
    checks.within("json_schema", _depth(schema), limits.SCHEMA_DEPTH, "levels, following each $ref")


def _plain_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _containers(root: Any) -> Iterator[tuple[Any, int]]:
    """Each object and array, with its level."""
    stack = [(root, 1)]
    while stack:
        value, level = stack.pop()
        if isinstance(value, dict | list):
            checks.within("json_schema", level, limits.SCHEMA_DEPTH, "levels or more")
            yield value, level
            stack += [(each, level + 1) for each in _values(value)]


def _values(container: dict[str, Any] | list[Any]) -> Any:
    return container.values() if isinstance(container, dict) else container


def _names(schema: dict[str, Any], *keywords: str) -> list[str]:
    """The strings that these keywords hold, by themselves, as items or as keys."""
    held = [schema.get(keyword) for keyword in keywords]
    flat = [name for each in held for name in (each if isinstance(each, dict | list) else [each])]
    return [name for name in flat if isinstance(name, str)]


def _depth(root: Any) -> int:
    """The levels on the longest path through `$ref`s. A cycle counts each of its members once."""
    import networkx as nx

    references = nx.DiGraph()
    references.add_node(id(root))
    levels, unread, by_name = {}, {id(root): root}, set()
    while unread:
        key, schema = unread.popitem()
        inside = list(_containers(schema))
        levels[key] = max((level for _, level in inside), default=0)
        for each, _ in inside:
            if isinstance(each, dict) and isinstance(reference := each.get("$ref"), str):
                if (target := _pointed_at(root, reference)) is None:
                    target = root
                    by_name.add(reference)
                references.add_edge(key, id(target))
                if id(target) not in levels:
                    unread[id(target)] = target
    levels[id(root)] *= 1 + len(by_name)  # An anchor or a URI may lead anywhere in the schema.
    cycles = nx.condensation(references)
    depths: dict[int, int] = {}
    for cycle in reversed(list(nx.topological_sort(cycles))):
        own = sum(levels[key] for key in cycles.nodes[cycle]["members"])
        depths[cycle] = own + max((depths[each] for each in cycles[cycle]), default=0)
    return max(depths.values())


def _pointed_at(root: Any, reference: str) -> Any:
    """What a JSON pointer such as "#/$defs/a" names, or None for any other reference."""
    start, *path = unquote(reference).split("/")
    target = root if start == "#" else None
    for key in path:
        if isinstance(target, list):
            target = {str(index): each for index, each in enumerate(target)}
        key = key.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target
