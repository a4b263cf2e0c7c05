"""Checks of arguments. Every layer may import this module.

A NumPy or torch scalar means what its plain form means.
"""

import reprlib
import sys
from collections.abc import Iterable
from itertools import islice
from numbers import Integral, Real
from typing import Any

from rollout import limits
from rollout.errors import RequestError, RolloutError

_INTEGER, _REAL = (int, Integral), (float, int, Real)  # The abstract classes are slow to ask.


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxstring = self.maxother = 80

    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to spell very long integers."""
        return repr(x) if x.bit_length() <= 128 else f"an integer of {x.bit_length()} bits"


def shown(value: object) -> str:
    """A value's `repr` for an error message, cut short if it is long."""
    return _Brief().repr(value)


def plain(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def integer(
    name: str, value: object, least: int | None = None, error: type[RolloutError] = RequestError
) -> int:
    """Booleans and whole floats are refused."""
    if not isinstance(value := plain(value), _INTEGER) or isinstance(value, bool):
        raise error(f"{name} must be an integer, not {shown(value)}")
    if (whole := int(value)).bit_length() > limits.INTEGER_BITS:
        raise error(f"{name} is {shown(whole)}, over the limit of {limits.INTEGER_BITS:,}")
    if least is not None and whole < least:
        raise error(f"{name} must be at least {least}, not {shown(whole)}")
    return whole


def number(name: str, value: object, least: float, most: float = sys.float_info.max) -> float:
    given = plain(value)
    is_real = isinstance(given, _REAL) and not isinstance(given, bool)
    if not (is_real and least <= given <= most):
        raise RequestError(
            f"{name} must be a number from {least:g} to {most:g}, not {shown(value)}"
        )
    return float(given)


def flag(name: str, value: object, error: type[RolloutError] = RequestError) -> bool:
    if not isinstance(value := plain(value), bool):
        raise error(f"{name} must be True or False, not {shown(value)}")
    return value


def choice(
    name: str, value: object, options: tuple[str, ...], error: type[RolloutError] = RequestError
) -> str:
    if not isinstance(value := plain(value), str) or value not in options:
        raise error(f"{name} must be one of {', '.join(map(repr, options))}, not {shown(value)}")
    return options[options.index(value)]


def text(name: str, value: object, most: int) -> str:
    """A string of at most so many characters, which UTF-8 can encode."""
    if not isinstance(value := plain(value), str):
        raise RequestError(f"{name} must be a string, not {shown(value)}")
    within(name, len(value), most, "characters")
    try:
        return value.encode().decode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{name} has half of a surrogate pair, {value[error.start]!r}, at index {error.start}"
        ) from None


def items(name: str, value: Any, most: int) -> tuple[Any, ...]:
    """The items of any iterable, even an endless one. A string or a scalar is one item."""
    if (value := plain(value)) is None:
        return ()
    if hasattr(value, "tolist"):  # An array or a tensor, whose items are slow to take one by one.
        value = value[: most + 1].tolist()
    if isinstance(value, str) or not isinstance(value, Iterable):
        return (value,)
    if len(found := tuple(islice(value, most + 1))) > most:
        raise RequestError(f"{name} has more items than the limit of {most:,}")
    return found


def within(name: str, size: int, most: int, unit: str) -> None:
    if size > most:
        raise RequestError(f"{name} has {size:,} {unit}, over the limit of {most:,}")
