"""Checks the arguments of the calls that change an engine's state, wherever they come from."""

from rollout import checks
from rollout.engine.execution.memory import TAGS
from rollout.errors import RequestError, WeightError


def check_pause_mode(mode: object) -> None:
    checks.choice("mode", mode, ("keep", "wait", "abort"))


def check_sleep_level(level: object) -> None:
    if checks.integer("level", level) not in (1, 2):
        raise RequestError(f"level must be 1 (keep the weights) or 2 (discard them), not {level}")


def tags_to_wake(tags: tuple[object, ...]) -> list[str]:
    return [checks.choice("a tag", tag, TAGS) for tag in tags or TAGS]


def check_adapter_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise WeightError(f"an adapter's name must be a non-empty string, not {name!r}")
