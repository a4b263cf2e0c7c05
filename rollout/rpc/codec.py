"""A message is one frame: JSON, and after a zero byte the contents of any arrays that it names.

The reader says which type it expects, so a frame never chooses a class. msgspec checks the types.
The standard library writes the text, as msgspec's formats lack either -inf or very long integers.
"""

import json
from typing import Any, TypeVar, get_origin, get_type_hints

import msgspec
import numpy as np
import torch
from torch import Tensor

from rollout.errors import TransferError

T = TypeVar("T")


def encode(message: object) -> bytes:
    arrays: list[bytes] = []
    end = 0

    def plain(value: object) -> object:
        nonlocal end
        if isinstance(value, np.ndarray):
            arrays.append(value.tobytes())
            start, end = end, end + value.nbytes
            return value.dtype.str, value.shape, start
        if isinstance(value, Tensor):
            return value.contiguous().view(torch.uint8).numpy(), value.dtype
        if isinstance(value, torch.dtype | torch.device):
            return str(value).removeprefix("torch.")
        return vars(value)

    text = json.dumps(message, default=plain).encode()
    return b"".join((text, b"\0", *arrays)) if arrays else text


class Message:
    """A frame that has arrived."""

    def __init__(self, frame: bytes) -> None:
        self._frame, self._arrays_at = frame, frame.find(b"\0") + 1
        try:
            self._fields = json.loads(frame[: self._arrays_at - 1] if self._arrays_at else frame)
        except (ValueError, RecursionError) as error:
            raise TransferError(f"a message is not JSON: {error}") from None

    def read(self, kind: type[T]) -> T:
        """Fields that `kind` lacks are ignored."""
        try:
            return msgspec.convert(self._fields, kind, dec_hook=self._custom)
        except (ValueError, RecursionError) as error:
            raise TransferError(f"a message is malformed: {error}") from None

    def _custom(self, kind: Any, value: Any) -> Any:
        """Any class but these must annotate its attributes."""
        if (get_origin(kind) or kind) is np.ndarray:
            dtype, shape, start = value
            return np.ndarray(shape, dtype, self._frame, self._arrays_at + start).copy()
        if kind is Tensor:
            data, dtype = map(self._custom, (np.ndarray, torch.dtype), value)
            return torch.as_tensor(data).view(dtype)
        if kind in (torch.dtype, torch.device):
            return torch.device(value) if kind is torch.device else vars(torch).get(value)
        made = object.__new__(kind)
        for name, hint in get_type_hints(kind).items():
            setattr(made, name, msgspec.convert(value[name], hint, dec_hook=self._custom))
        return made
