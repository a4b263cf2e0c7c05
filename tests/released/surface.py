"""Lists what users can rely on, one fact to a line. An addition adds lines and changes none."""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import tomllib
from unittest import mock

import rollout
from tests.tiny import open_engine, tiny_model

MODULES = ("rollout", "rollout.train", "rollout.integrations.trl")
PROTOCOLS = ("__await__", "__enter__", "__eq__", "__exit__", "__getitem__", "__len__")
MADE_BY_THE_ENGINE = ("Mask", "Request")  # Their constructors take private objects.


def facts(tree):
    """`tree` is the checkout that `rollout` came from."""
    project = tomllib.loads((tree / "pyproject.toml").read_text())["project"]
    yield f"package {project['name']}"
    yield from (f"extra {name}" for name in project["optional-dependencies"])
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from _public_name(f"{module.__name__}.{name}", getattr(module, name))
    with open_engine(tiny_model(), max_running=1) as engine:
        yield from (f"stats {key}" for key in engine.stats())
    for name, target in project["scripts"].items():
        yield from _command(name, _parser_of(pkgutil.resolve_name(target)))


def entry_point(tree):
    """The function behind the `rollout` command."""
    project = tomllib.loads((tree / "pyproject.toml").read_text())["project"]
    return pkgutil.resolve_name(project["scripts"]["rollout"])


def _public_name(name, value):
    if inspect.isclass(value):
        yield from _class(name, value)
    elif callable(value):
        yield from _arguments(name, value)
    else:
        yield f"{name} is a {type(value).__name__}"


def _class(name, kind):
    yield f"{name} is a class"
    for base in kind.__mro__[1:]:
        if (public := _public_spelling(base)) and (not _is_trls(kind) or _is_trls(base)):
            yield f"{name} derives from {public}"
    if not _is_ours(kind):
        yield f"{name} is {_public_spelling(kind)}"
        return
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    for field in fields:
        yield f"{name}.{field.name} is a field" + " that == ignores" * (not field.compare)
    if fields and kind.__dataclass_params__.frozen:
        yield f"{name} is frozen"
    if inspect.isfunction(kind.__init__) and kind.__name__ not in MADE_BY_THE_ENGINE:
        yield from _arguments(name, kind.__init__, is_method=True)
    if _is_trls(kind):  # Its methods are TRL's, and change with TRL.
        return
    own = {member for base in kind.__mro__ if _is_ours(base) for member in vars(base)}
    for member in sorted(own - {field.name for field in fields}):
        value = getattr(kind, member)
        if member in PROTOCOLS:
            yield f"{name} has {member}"
        elif member.startswith("_"):
            continue
        elif callable(value):
            yield from _arguments(f"{name}.{member}", value, is_method=True)
        else:
            yield f"{name}.{member} is an attribute"


def _arguments(name, function, *, is_method=False):
    """The first line lists the required arguments, so a new one without a default changes it."""
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    named = [
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    required = sorted(each.name for each in named if each.default is each.empty)
    yield f"{name}() requires {', '.join(required) or 'nothing'}"
    for place, each in enumerate(parameters):
        if each.kind == each.VAR_KEYWORD:
            yield f"{name}(**)"
        elif each.kind == each.VAR_POSITIONAL:
            yield f"{name}(*) from place {place}"
        else:
            default = "" if each.default is each.empty else f"={each.default!r}"
            where = "" if each.kind == each.KEYWORD_ONLY else f", place {place}"
            yield f"{name}({each.name}{default}) {each.kind.description}{where}"


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "rollout"


def _is_trls(kind):
    return kind.__name__.startswith("GRPO")


def _public_spelling(kind):
    """None for a private class, which may come and go."""
    if _is_ours(kind) and kind.__name__ not in rollout.__all__:
        return None
    package = kind.__module__.partition(".")[0]
    is_telling = package in ("rollout", "trl") or kind.__name__ in ("Future", "Sequence")
    return f"{package}.{kind.__name__}" if is_telling or issubclass(kind, Exception) else None


def _parser_of(main):
    """Stops the program as it begins to read its arguments."""
    stop = {"autospec": True, "side_effect": StopIteration}
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", **stop) as parse:
        try:
            main()
        except StopIteration:
            return parse.call_args.args[0]
    raise AssertionError("the command did not use argparse")


def _command(name, parser):
    required = [each for each in parser._actions if each.required]
    spelled = [(each.option_strings or [each.dest.upper()])[-1] for each in required]
    yield f"$ {name} requires {' '.join(spelled)}"
    for action in parser._actions:
        if action.nargs == argparse.PARSER:
            for command, inner in action.choices.items():
                yield from _command(f"{name} {command}", inner)
            continue
        for flag in action.option_strings or [action.dest.upper()]:
            yield f"$ {name} {flag} {_usage(action)}"
            yield from (f"$ {name} {flag} may be {choice}" for choice in action.choices or ())


def _usage(action):
    """Most flags have no default of their own, and leave it to the API."""
    words = [f"nargs={1 if action.nargs is None else action.nargs}"]
    if action.type in (int, float):
        words.append(f"type={action.type.__name__}")
    if isinstance(action, argparse._AppendAction):
        words.append("repeatable")
    if action.default not in (None, argparse.SUPPRESS):
        words.append(f"default={action.default}")
    return " ".join(words)
