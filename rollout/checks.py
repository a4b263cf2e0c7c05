"""Checks of scalar arguments. Every layer may import this module."""

import math
from numbers import Integral, Real

import numpy as np

from rollout.errors import RequestError, RolloutError

_INTEGER, _REAL = (int, Integral), (float, int, Real)  # The abstract classes are slow to ask.


def integer(
    name: str, value: object, least: int | None = None, error: type[RolloutError] = RequestError
) -> int:
    """Accepts Python and NumPy integers, but not booleans or whole floats."""
    if not isinstance(value, _INTEGER) or isinstance(value, bool):
        raise error(f"{name} must be an integer, not {value!r}")
    if least is not None and int(value) < least:
        raise error(f"{name} must be at least {least}, not {value!r}")
    return int(value)


def number(name: str, value: object, least: float, most: float = math.inf) -> float:
    if not isinstance(value, _REAL) or isinstance(value, bool) or not least <= float(value) <= most:
        raise RequestError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")
    return float(value)


def flag(name: str, value: object, error: type[RolloutError] = RequestError) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise error(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(
    name: str, value: object, options: tuple[str, ...], error: type[RolloutError] = RequestError
) -> str:
    if not isinstance(value, str) or value not in options:
        raise error(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value
